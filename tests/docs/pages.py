"""The pages of the manual, and the code in them."""

import ast
import asyncio
import inspect
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import yaml

from realsys.config.file import load_config, read_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BASE = {"model": "owner/model", "data": {"train": "train.jsonl"}, "reward": "exact_match"}

_FENCE = re.compile(r"^([ \t]*)(`{3,}|~{3,})([^\n]*)\n(.*?)^\1\2[ \t]*$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    language: str  # `inline` for code between backticks
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def adapted(self, replacements=None):
        """A stand-in that fits nothing is an error, or the snippet would run with the page's own address."""
        text = self.text
        for old, new in (replacements or {}).items():
            assert old in text, f"{self} no longer has {old!r}"
            text = text.replace(old, str(new))
        return text

    def run(self, replacements=None, **names):
        """Execute it among `names`, and return what it leaves. It may `await`, and tracebacks show the page's lines."""
        source = "\n" * self.line + self.adapted(replacements)
        code = compile(source, str(self.page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, names)):
            asyncio.run(result)
        return names

    def save(self, folder):
        """Write it to the file that its first line names, as `# rewards.py` does."""
        path = folder / re.match(r"# (\w+\.(?:py|yaml))\b", self.text)[1]
        path.write_text(self.text)
        return path


def _line(text, match):
    return text.count("\n", 0, match.start()) + 1


def prose(page):
    """Without the blocks, and with the same line numbers."""
    return _FENCE.sub(lambda match: "\n" * match[0].count("\n"), page.read_text(encoding="utf-8"))


def _snippets(page):
    for match in _FENCE.finditer(text := page.read_text(encoding="utf-8")):
        yield Snippet(page, _line(text, match), match[3].strip(), textwrap.dedent(match[4]))
    for match in re.finditer(r"`([^`]+)`", text := prose(page)):
        yield Snippet(page, _line(text, match), "inline", " ".join(match[1].split()))


SNIPPETS = [snippet for page in PAGES for snippet in _snippets(page)]


def snippets(*languages):
    return [each for each in SNIPPETS if each.language in languages]


def matching(language, page, words):
    return [each for each in snippets(language) if each.page.name == page and words in each.text]


def the(language, page, words):
    found = matching(language, page, words)
    assert len(found) == 1, f"{page} has {len(found)} {language} blocks with {words!r}"
    return found[0]


def write_config(snippet, folder, base=BASE):
    """A file with the settings of a yaml block, over those of `base`."""
    (path := folder / "run.yaml").write_text(snippet.text)
    given = read_settings(path)  # the real reader, which refuses a repeated key
    merged = {key: base[key] | value for key, value in given.items() if isinstance(base.get(key), dict)}
    path.write_text(yaml.safe_dump(base | given | merged))
    return path


def config_for(snippet, folder, words=None):
    """Save a python block as a user would, and load the yaml block of its page that names the file, or has `words`."""
    name = snippet.save(folder).name
    return load_config(write_config(the("yaml", snippet.page.name, words or f"{name}:"), folder))
