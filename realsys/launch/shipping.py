"""A user's Python files, for a node that lacks them."""

import importlib.machinery
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from realsys.errors import ConfigError
from realsys.launch.local import python_path
from realsys.loading import split_spec

MAX_BYTES = 32 << 20


def code_folders(specs: Iterable[str]) -> list[str]:
    """The folders from which these are imported, but for installed packages."""
    folders, search = [], [*python_path().split(os.pathsep), os.getcwd()]
    for source in (split_spec(spec)[0] for spec in specs):
        if source.endswith(".py"):
            folders.append(os.path.dirname(os.path.abspath(source)))
        elif (top := source.partition(".")[0]) not in ("realsys", "realsys_workers", *sys.stdlib_module_names):
            folders += [each for each in search if each and importlib.machinery.PathFinder.find_spec(top, [each])][:1]
    return [each for each in dict.fromkeys(folders) if not each.endswith(("site-packages", "dist-packages"))]


def pack(folders: Iterable[str]) -> dict[str, bytes]:
    files, size = {}, 0
    for folder in folders:
        for path in _python_files(Path(folder)):
            if (size := size + path.stat().st_size) > MAX_BYTES:
                raise ConfigError(
                    f"{folder} has over {MAX_BYTES >> 20} MiB of Python files, too many to send to other nodes. "
                    "Move what the workers import into a folder of its own"
                )
            files[str(path)] = path.read_bytes()
    return files


def unpack(files: Mapping[str, bytes], mirror: str) -> bool:
    """Write them under `mirror`, unless all are in their own places, beside whatever else they read. Says which."""
    if all(os.path.isfile(path) and Path(path).read_bytes() == content for path, content in files.items()):
        return False
    for path, content in files.items():
        (copy := Path(mirror + path)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return True


def _python_files(folder: Path) -> Iterator[Path]:
    """It goes down only through folders that have some, so not into environments, data or runs."""
    if files := [path for path in folder.glob("*.py") if path.is_file()]:
        yield from files
        for inner in folder.iterdir():
            if inner.name.isidentifier() and inner.is_dir() and not inner.is_symlink():
                yield from _python_files(inner)
