"""Writing a run's files so that a reader, or a crash, never meets half of one."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def write_whole(path: Path, lines: Iterable[str]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(draft, "w", encoding="utf-8") as file:
        file.writelines(lines)
    os.replace(draft, path)


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN, and strict readers refuse Python's."""
    clean = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    return json.dumps(clean) + "\n"


@contextlib.contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A draft to fill, which takes the place of `path` once all of it is on the disk."""
    draft = path.with_name(f".{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        sync(*draft.rglob("*"), draft)
        remove_folder(path)
        os.rename(draft, path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """The name goes first, so that what a crash leaves of the folder is not taken for the whole."""
    if path.exists():
        doomed = path.with_name(f".{path.name}.draft-old")
        shutil.rmtree(doomed, ignore_errors=True)
        os.rename(path, doomed)
        shutil.rmtree(doomed)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries named `step_N`, in order."""
    named = {path.name.removeprefix("step_").removesuffix(suffix): path for path in folder.glob(f"step_*{suffix}")}
    return dict(sorted((int(number), path) for number, path in named.items() if number.isdecimal()))
