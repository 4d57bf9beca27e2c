"""Links, yaml blocks and command lines. A new one is found and checked without a change here."""

import argparse
import collections
import json
import re
import shlex
import subprocess
import sys
import unittest.mock
import urllib.parse

import pytest
from pages import BASE, PAGES, ROOT, SNIPPETS, prose, snippets, write_config

from realsys import run_worker
from realsys.cli import COMMANDS
from realsys.config.file import load_config
from realsys.errors import ConfigError

# What stands for a value in a synopsis, where the parser would not take the word itself.
PLACEHOLDERS = {"N": "2", "SECONDS": "2", "TOKENS": "256", "PORT": "30000", "key=value": "seed=1"}


def anchors(page):
    """As GitHub makes them of the headings."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ +(.+)", prose(page), re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        slug = re.sub(r"[^\w\- ]", "", words.strip().lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


def broken_links(page):
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]+`", "", prose(page))):
        if not (parts := urllib.parse.urlsplit(link)).scheme:
            target = page.parent / parts.path if parts.path else page
            if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
                yield link


def commands(snippet):
    """The words of each simple command, without the variables that are set for it."""
    for line in snippet.text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, words = True, []
        for word in [*lexer, ";"]:
            if set(word) <= set(lexer.punctuation_chars):
                yield from [words] if words else []
                words = []
            elif words or not re.match(r"[A-Z_]+=|\$$", word):
                words.append(word.removeprefix(".venv/bin/"))


def calls_of(*start):
    """In sh blocks, and in the text."""
    inline = [each for each in snippets("inline") if each.text.startswith(" ".join(start) + " ")]
    return [
        pytest.param(each, words[len(start) :], id=str(each))
        for each in [*snippets("sh"), *inline]
        for words in commands(each)
        if tuple(words[: len(start)]) == start
    ]


def check_call(words, whole=True):
    """Parse it as `realsys` does. Unless it is `whole`, it may lack what is required."""
    bare = [word if "=" in word.strip("[]").removeprefix("key=") else word.strip("[]") for word in words]
    name, *argv = [PLACEHOLDERS.get(word, word) for word in bare if word != "..."] or ["--help"]
    if name in ("--help", "COMMAND"):
        return
    COMMANDS[name].declare(parser := argparse.ArgumentParser(f"realsys {name}", allow_abbrev=False))
    for action in () if whole else parser._actions:
        action.required = False
    args = argparse.Namespace() if "--help" in argv else parser.parse_intermixed_args(argv)
    config = str(getattr(args, "config", ""))
    if config.startswith("examples/") or getattr(args, "overrides", None):
        load_config(ROOT / config if config.startswith("examples/") else BASE, args.overrides)
    load_config(BASE, [f"workers.{each}" for each in getattr(args, "counts", None) or ()])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    text = "# A `b.c` & d\n```sh\n# e\n```\n[1](#a-bc--d) [2](a.md#e) [3](b.md) [4](https://example.org/#x)"
    (tmp_path / "a.md").write_text(text)
    assert list(broken_links(tmp_path / "a.md")) == ["a.md#e", "b.md"]


def test_no_block_escapes_the_checks_by_its_label():
    known = ("python", "yaml", "sh", "inline", "text", "json", "")
    assert [f"{each}: {each.language}" for each in SNIPPETS if each.language not in known] == []
    assert [page.name for page in PAGES if "```" in prose(page)] == []
    for each in snippets("json"):
        json.loads(each.text)


@pytest.mark.parametrize("snippet", snippets("yaml"), ids=str)
def test_a_yaml_block_is_a_config(snippet, monkeypatch, tmp_path):
    monkeypatch.setenv("JUDGE_KEY", "a-key")
    config = load_config(write_config(snippet, tmp_path))
    assert load_config(config.plain()) == config


@pytest.mark.parametrize(("snippet", "words"), calls_of("realsys"))
def test_a_realsys_command_is_accepted(snippet, words):
    check_call(words, whole=snippet.language == "sh")


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("trian run.yaml", KeyError),
        ("train", SystemExit),
        ("train run.yaml --dry", SystemExit),
        ("train run.yaml trainer.step=3", ConfigError),
        ("train examples/none.yaml", ConfigError),
        ("scale runs/mine server=3", ConfigError),
    ],
)
def test_a_wrong_command_is_noticed(line, error):
    check_call(shlex.split("train CONFIG.yaml [key=value ...] [--dry-run] sampling.stop=[a]"))
    with pytest.raises(error):
        check_call(line.split())


@pytest.mark.parametrize(("snippet", "words"), calls_of("python", "-m", "realsys.run_worker"))
def test_a_workers_command_is_accepted(snippet, words, monkeypatch):
    def started(flags, own_process):
        raise InterruptedError(flags.worker_name)

    monkeypatch.setattr(run_worker, "_run", started)
    monkeypatch.setattr(run_worker, "faulthandler", unittest.mock.Mock())
    monkeypatch.setattr(sys, "argv", ["run_worker", *words])
    with pytest.raises(InterruptedError, match=r"\w+/\d+"):
        run_worker.main()


def test_scripts_exist_with_the_flags_that_they_are_given():
    calls = [each.values for each in (*calls_of("python"), *calls_of("sbatch"))]
    ours = [(snippet, words) for snippet, words in calls if re.match("(benchmarks|docs|examples|tests)/", words[0])]
    assert len(ours) > 15
    for snippet, (script, *argv) in ours:
        source = (ROOT / script).read_text()
        source += (ROOT / "benchmarks/harness.py").read_text() if "make_parser(" in source else ""
        assert [flag for flag in argv if flag.startswith("--") and f'"{flag}"' not in source] == [], str(snippet)


def test_make_targets_and_extras_exist():
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {each.values[1][0] for each in calls_of("make")} <= set(targets)
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = re.findall(r"(?:'\.|realsys)\[([\w,]+)\]", text) + re.findall(r"`(\w+)` extra\b", text)
    extras = re.findall(r'^ +"(\w+)": \[', (ROOT / "setup.py").read_text(), re.MULTILINE)
    assert "lora" in named and set(",".join(named).split(",")) <= set(extras)


@pytest.mark.parametrize("snippet", snippets("sh"), ids=str)
def test_a_sh_block_is_sh(snippet):
    subprocess.run(["sh", "-n"], input=snippet.text, text=True, check=True)


def test_the_curl_lines_are_answered(tmp_path):
    from support.serving import Served, agree
    from support.tiny import make_model, save_model

    folder, replies = save_model(tmp_path, seed=1), {}
    with Served() as server:
        for _, (address, flag, body) in (each.values for each in calls_of("curl")):
            assert address.startswith("localhost:30000/") and flag == "-d"
            path = address.removeprefix("localhost:30000")
            replies[path] = server.call(path, body.replace("runs/sums/final", folder).encode())
        after = server.generate()
    assert 1 <= len(replies["/generate"]["output_ids"]) <= 8
    assert replies["/v1/chat/completions"]["choices"][0]["message"]["role"] == "assistant"
    assert after["meta_info"]["weight_version"] == "25"
    logprobs = [each[0] for each in after["meta_info"]["output_token_logprobs"]]
    assert agree(logprobs, make_model(seed=1), [5, 6], after["output_ids"])
