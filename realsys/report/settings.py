"""The runs' settings and their changes, redacted, in the form in which the page compares them."""

import contextlib
import json
import string
from typing import Any

from realsys.config.recorded import NOT_SET, comparable, comparable_run
from realsys.errors import ConfigError
from realsys.masking import mask
from realsys.report.record import Record
from realsys.runs.folder.run_folder import RunFolder


def compared_settings(records: list[Record]) -> list[dict[str, Any]]:
    """For each run: its `config` by dotted key, and its `changes` at resumes."""
    configs = [comparable_run(record.config) for record in records]
    contents = _differing_contents([_digests(record) for record in records])
    return [
        {"config": config | of_inputs, "changes": _changes(record, config)}
        for record, config, of_inputs in zip(records, configs, contents, strict=True)
    ]


def _digests(record: Record) -> dict[str, str]:
    with contextlib.suppress(ConfigError):
        if isinstance(digests := RunFolder(record.folder).record().get("digests"), dict):
            return {key: str(digest) for key, digest in digests.items()}
    return {}


def _differing_contents(digests: list[dict[str, str]]) -> list[dict[str, str]]:
    """The model, data and code whose content differs between the runs, which it can do under the same path.

    A letter stands for each digest, because a plain hash of a short file would let a reader test guesses at its text.
    """
    rows: list[dict[str, str]] = [{} for _ in digests]
    for key in dict.fromkeys(key for of_run in digests for key in of_run):
        versions = list(dict.fromkeys(of_run[key] for of_run in digests if key in of_run))
        for row, of_run in zip(rows, digests, strict=True):
            if len(versions) > 1 and key in of_run:
                row[f"content of {mask(key)}"] = f"version {string.ascii_uppercase[versions.index(of_run[key])]}"
    return rows


def _changes(record: Record, config: dict[str, str]) -> list[dict[str, Any]]:
    """Each has the `step` after which it applied, and a `key`. Those of settings also have `old` and `new`."""
    changes = []
    for line in record.changes():
        for sentence in line["changes"]:
            key, _, values = sentence.partition(": ")
            change = {"step": line["after_step"], "key": mask(key)}
            if pair := _old_and_new(values):
                change |= {"old": _redacted(key, pair[0], config), "new": _redacted(key, pair[1], config)}
            elif values.startswith("perhaps"):  # a hidden value that could not be compared
                continue
            if key != "run_dir":
                changes.append(change)
    return changes


def _old_and_new(text: str) -> tuple[str, str] | None:
    """Split `old -> new`. Each is JSON, which may itself hold an arrow, or NOT_SET."""
    with contextlib.suppress(ValueError, RecursionError):
        end = len(NOT_SET) if text.startswith(NOT_SET) else json.JSONDecoder().raw_decode(text)[1]
        between, arrow, new = text[end:].partition(" -> ")
        if arrow and not between:
            if new != NOT_SET:
                json.loads(new)
            return text[:end], new
    return None


def _redacted(key: str, value: str, config: dict[str, str]) -> str:
    """Redact a setting's value as the config's own are, since the first release recorded changes in clear."""
    if value == NOT_SET:
        return value
    names, settings = key.split("."), json.loads(value)
    while names:
        name = names.pop()
        # The `path` beside `args` says whether they are a built-in's arguments, which are not hidden.
        path = config.get(".".join([*names, "path"]), "null") if name == "args" else "null"
        settings = {"path": json.loads(path), name: settings}
    return comparable(settings, {}).get(key, "(hidden)")
