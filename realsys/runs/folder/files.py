"""Atomic writes, so that neither a reader nor a crash ever finds half of a file."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from realsys.masking import mask_values


def write_whole(path: Path, lines: Iterable[str | bytes], durable: bool = False) -> None:
    """Write a file atomically. `durable` also fsyncs it, for a file that a resume needs after a power cut."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(draft, "xb") as file:
            file.writelines(line.encode() if isinstance(line, str) else line for line in lines)
        if durable:
            sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def free_name(path: Path) -> Path:
    """`path`, or if that is taken the first of `path-2`, `path-3`, ... that is not."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def set_aside(path: Path, name: str) -> Path:
    """Rename within the same folder, which copies nothing and keeps relative links working."""
    os.rename(path, aside := free_name(path.with_name(name)))
    sync(path.parent)
    return aside


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN, and strict readers refuse Python's."""
    clean = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    if "error" in clean:  # a traceback may quote a key
        clean["error"] = mask_values(clean["error"])
    return json.dumps(clean) + "\n"


@contextlib.contextmanager
def whole_folder(path: Path, make_room: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a draft folder to fill. Once it is synced to disk, call `make_room`, and rename the draft to `path`."""
    draft = path.with_name(f".{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        sync(path.parent.parent)
    draft.mkdir()
    try:
        yield draft
        sync(*draft.rglob("*"), draft)
        make_room()
        os.rename(draft, path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename the folder before deleting it, so that a crash can't leave a partial folder under its real name."""
    if path.exists():
        renamed = path.with_name(f".{path.name}.draft-old")
        shutil.rmtree(renamed, ignore_errors=True)
        os.rename(path, renamed)
        shutil.rmtree(renamed)


def append_whole(path: Path, text: str) -> None:
    """Append all of `text` or none: a partial write is truncated away. The file must have a single writer."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries named `step_N`, in order."""
    pattern = re.compile(rf"step_(0|[1-9][0-9]*){re.escape(suffix)}")
    names = os.listdir(folder) if folder.is_dir() else ()
    return dict(sorted((int(found[1]), folder / name) for name in names if (found := pattern.fullmatch(name))))
