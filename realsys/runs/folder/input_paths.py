"""A run must not read its inputs from a place that it will move or replace."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from realsys.config import RunConfig
from realsys.errors import ConfigError
from realsys.runs.folder.files import free_name


def refuse_inputs_within(config: RunConfig, places: list[Path]) -> None:
    """Refuse a config with an input inside `places`. Any string may be a path, since user code takes arguments too."""
    replaced = {form: place for place in places for form in _forms(place)}
    for key, text in _texts(config.model_dump(mode="json", by_alias=True, exclude={"run_dir"})):
        for path in _paths(text, with_contents=key == "model"):
            if found := [replaced[each] for form in _forms(path) for each in (form, *form.parents) if each in replaced]:
                other = shlex.quote(f"run_dir={free_name(Path(config.run_dir))}")
                raise ConfigError(
                    f"{key} is read from {found[0]}, which this run would move or replace. Train into another folder, "
                    f"as with {other}, or copy what {key} needs out of {config.run_dir} and give the copy"
                )


def _forms(path: Path) -> set[Path]:
    """The path as written, and with its symlinks resolved."""
    return {Path(os.path.abspath(path)), Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))}


def _paths(text: str, with_contents: bool) -> list[Path]:
    """The paths that `text` may name. `with_contents` adds a folder's entries: a model's may be links to elsewhere."""
    path = os.path.expanduser(text.rpartition(":")[0] if ".py:" in text else text)
    if "\0" in path or not (os.path.isabs(path) or (os.sep in path and os.path.exists(path))):
        return []
    return [Path(path), *(Path(path).iterdir() if with_contents and os.path.isdir(path) else ())]


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}.{name}".removeprefix("."))
