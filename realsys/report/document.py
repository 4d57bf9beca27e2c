"""Writes the report: one HTML page with the runs as JSON. Scripts insert the runs' text as text, never as markup."""

import base64
import hashlib
import json
import os
import string
import time
from importlib import resources
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError
from realsys.report.answers import collect_answers
from realsys.report.record import Record
from realsys.report.settings import compared_settings
from realsys.report.summary import summarise
from realsys.runs.folder.files import write_whole

_MARK = b'<meta name="generator" content="realsys report">'
_CHECKSUM_PREFIX = b"<!-- sha256 "
_FIRST_PARTS, _LAST_PART = ("dom.js", "link.js", "style.css"), "main.js"


def write_report(run_dirs: list[Path], output: Path, steps: list[range] | None, max_tokens: int) -> list[str]:
    """Write the report to `output`. Returns warnings."""
    records = [Record(path) for path in {path.resolve(): path for path in run_dirs}.values()]
    _check_output(output)
    runs, blocks, warnings = [], [], []
    settings = compared_settings(records)
    for number, (record, name) in enumerate(zip(records, _names(records), strict=True)):
        answers = collect_answers(record, number, steps, max_tokens // len(records))
        blocks += [_block(*each) for each in answers.blocks.items()]
        runs.append({"name": name, **summarise(record), **settings[number], **answers.index})
        runs[-1]["damage"] = record.damage()  # last, since it names only lines that have been read
        warnings += [f"warning: {name}: {warning}" for warning in (*record.damage(), *answers.warnings)]
    script = _joined_parts(".js")
    page = string.Template(_part("page.html")).substitute(
        style=_joined_parts(".css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data="".join([_block("runs", {"made": time.time(), "runs": runs}), *blocks]),
    )
    try:
        write_whole(output.resolve(), [page, _checksum_line(page.encode()).decode()])
    except OSError as error:
        raise ConfigError(f"{output} can't be written: {error.strerror}. Choose another place with --output") from None
    return warnings


def _checksum_line(page: bytes) -> bytes:
    """The page's last line, by which the next report knows that nobody has edited this one."""
    return _CHECKSUM_PREFIX + hashlib.sha256(page).hexdigest().encode() + b" -->\n"


def _check_output(output: Path) -> None:
    if output.is_file():
        with open(output, "rb") as file:
            if _MARK in (start := file.read(500)) or not start:
                page, prefix, rest = (start + file.read()).rpartition(_CHECKSUM_PREFIX)
                if not prefix or prefix + rest == _checksum_line(page):
                    return
                raise ConfigError(f"{output} has been edited, so it is left alone. Choose a file with --output")
    if output.exists():
        raise ConfigError(f"{output} exists and is not a report, so it is left alone. Choose a file with --output")


def _names(records: list[Record]) -> list[str]:
    """Each folder's name, with as much of its path as tells them apart."""
    paths = [record.folder.resolve() for record in records]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _block(name: str, data: Any) -> str:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    text = text.replace("<", "\\u003c")  # a literal </script> in the data would end the element
    return f'<script type="application/json" id="{name}">{text}</script>\n'


def _part(name: str) -> str:
    return (resources.files("realsys.report") / "page" / name).read_text(encoding="utf-8")


def _joined_parts(suffix: str) -> str:
    """All of the page's scripts or styles: the shared ones, the sections' by name, and the one that starts the page."""
    names = [file.name for file in (resources.files("realsys.report") / "page").iterdir()]
    names = [name for name in names if name.endswith(suffix) and not name.startswith(".")]
    names.sort(key=lambda name: (name not in _FIRST_PARTS, name == _LAST_PART, name))
    return "".join(map(_part, names))
