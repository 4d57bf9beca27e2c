"""A copy of the user's Python files, from which every process of a run imports them.

Only the source comes from the copy. A module keeps its own path as `__file__`, so it finds the data beside it.
"""

import ast
import collections
import contextlib
import functools
import importlib.machinery as machinery
import importlib.util
import itertools
import linecache
import os
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

VARIABLE = "REALSYS_CODE"  # the snapshot's folder, for child processes
MAX_FOLLOWED_BYTES = 8 << 20  # the most source that is parsed to follow imports
# Limits on the other Python files nearby, which might be imported by a computed name. The nearest are copied first.
MAX_NEARBY_BYTES, MAX_NEARBY_FILES, MAX_LISTED_ENTRIES = 24 << 20, 2_000, 50_000

_OURS = ("realsys", "realsys_workers")
_NOT_SOURCE = {"__pycache__", "node_modules"}
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_IMPORTED = ".imported"  # suffix of an empty marker file beside each copy that the run's code imports


class CodeSnapshot:
    """A folder that several processes share. Once a file has been copied, its copy never changes."""

    def __init__(self, folder: str) -> None:
        self.folder, self._tree = folder, os.path.join(folder, "files")

    def copy_of(self, path: str) -> str:
        return self._tree + path

    def has(self, path: str) -> bool:
        return os.path.isfile(self.copy_of(path))

    def read(self, path: str) -> bytes:
        return Path(self.copy_of(path)).read_bytes()

    def imported(self) -> list[str]:
        """The files that the code is known to import, at once or inside a function."""
        marks = Path(self._tree).rglob(f"*{_IMPORTED}")
        return sorted(str(mark).removeprefix(self._tree).removesuffix(_IMPORTED) for mark in marks)

    def search_path(self) -> list[str]:
        """Where the controller finds the user's top-level modules."""
        listing = Path(self.folder, "search")
        return os.fsdecode(listing.read_bytes()).split("\0")[:-1] if listing.exists() else []

    def locate(self, folder: str) -> str:
        """The user's folder, or its copy on a host that lacks it."""
        absent = os.path.exists(os.path.join(self.folder, "received")) and not os.path.isdir(folder)
        return self.copy_of(folder) if absent else folder

    def add(self, sources: Iterable[str]) -> None:
        """Copy these modules and absolute `.py` paths, what they import, and the Python files near them."""
        search = [folder for folder in map(os.path.abspath, [*sys.path, "."]) if is_users(folder)]
        files: list[str] = []
        source_folders: list[str] = []
        for source in sources:
            files += [source] if source.endswith(".py") else self._find(source, search, source_folders)
            if source.endswith(".py"):
                source_folders.append(os.path.dirname(source))
        if files:
            self.follow(files, source_folders, search)
            Path(self.folder, "search").write_bytes(b"".join(os.fsencode(each) + b"\0" for each in search))

    def follow(self, files: Iterable[str], source_folders: list[str], search: list[str]) -> None:
        """Copy `files`, what they import, and the Python files near them.

        `source_folders` are the folders that the code lives in, and `search` the others from which it may import.
        """
        waiting, seen, budget, computes_names = collections.deque(files), set(), MAX_FOLLOWED_BYTES, False
        source_folders = list(dict.fromkeys(source_folders))
        packages: list[str] = []
        while waiting:
            if (path := waiting.popleft()) in seen or not self._copy_file(path, imported=True):
                continue
            seen.add(path)
            if path.endswith("__init__.py"):
                packages.append(os.path.dirname(path))
            if (budget := budget - len(source := self.read(path))) < 0:
                continue
            for level, name in _imports(source):
                if name is None:
                    computes_names = True
                elif level:
                    waiting += self._files_of(name, os.path.normpath(os.path.join(path, *[".."] * level)))
                else:
                    waiting += self._find(name, search, packages, beside=source_folders)
        for path in _nearby([*source_folders, *(each for each in packages if each not in search)]):
            self._copy_file(path, imported=computes_names)

    def pack(self) -> dict[bytes, bytes]:
        """The snapshot's files by relative path, to send to another host."""
        files = (path for path in Path(self.folder).rglob("*") if path.suffix == ".py" or path.name == "search")
        return {bytes(path.relative_to(self.folder)): path.read_bytes() for path in files if path.is_file()}

    def unpack(self, files: Mapping[bytes, bytes]) -> None:
        for name, content in {**files, b"received": b""}.items():
            (path := Path(self.folder, os.fsdecode(name))).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def _copy_file(self, path: str, imported: bool) -> bool:
        """Copy one file into the snapshot. Returns False if it can't be read; importing it will report why."""
        copy = Path(self.copy_of(path))
        if not copy.is_file():
            try:
                content = Path(path).read_bytes()
            except OSError:
                return False
            copy.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder) as draft, contextlib.suppress(FileExistsError):
                draft.write(content)
                draft.flush()
                os.link(draft.name, copy)  # atomic, and fails if another process copied the file first
        if imported:
            Path(f"{copy}{_IMPORTED}").touch()
        return True

    def _find(self, name: str, search: list[str], roots: list[str], beside: Iterable[str] = ()) -> list[str]:
        """The user's files that `import name` may run. The folders that have them are added to `roots`."""
        top = name.partition(".")[0]
        if top in _OURS or top in sys.stdlib_module_names:
            return []
        found = {folder: files for folder in [*search, *beside] if (files := self._files_of(name, folder))}
        if not found and (folder := _editable_root(top)):
            if folder not in search:
                search.append(folder)
            found = {folder: self._files_of(name, folder)}
        roots += found
        return [path for files in found.values() for path in files]

    def _files_of(self, name: str, folder: str) -> list[str]:
        stems = itertools.accumulate(filter(None, name.split(".")), os.path.join, initial=folder)
        paths = (path for stem in list(stems)[1:] for path in (f"{stem}/__init__.py", f"{stem}.py"))
        return [path for path in paths if os.path.isfile(path) or self.has(path)]


def is_users(path: str) -> bool:
    """Whether a file or folder lies outside Python's own library and the installed packages."""
    installed = {"site-packages", "dist-packages"} & set(path.split(os.sep))
    return not installed and not (path + os.sep).startswith(_standard_library())


def users_files(modules: Iterable[str]) -> dict[str, str]:
    """By name, the source files of those imported modules that are the user's."""
    files = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in modules}
    return {
        name: os.path.abspath(file)
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and name.partition(".")[0] not in _OURS and is_users(file)
    }


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def _editable_root(top: str) -> str | None:
    """`pip install -e` can make a package importable whose folder is not on `sys.path`."""
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(top)) and spec.origin and is_users(spec.origin):
            for ending in (f"/{top}/__init__.py", f"/{top}.py"):
                if spec.origin.endswith(ending):
                    return spec.origin.removesuffix(ending)
    return None


def _imports(source: bytes) -> Iterator[tuple[int, str | None]]:
    """Each module that the source may import: its leading dots and its name, which is None if it is computed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # importing the file will report the error
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, each.name) for each in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module or ''}.{each.name}") for each in names)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=args):
                if called in ("import_module", "__import__"):
                    name = args[0].value if args and isinstance(args[0], ast.Constant) else None
                    yield 0, name if isinstance(name, str) and not name.startswith(".") else None


def _nearby(folders: list[str]) -> Iterator[str]:
    """The Python files in and under these folders, breadth first and within the limits."""
    waiting, seen = collections.deque(folders), set()
    size, count, listed = 0, 0, 0
    while waiting and listed < MAX_LISTED_ENTRIES:
        if (folder := waiting.popleft()) in seen:
            continue
        seen.add(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            # One folder of data must not use up the whole limit.
            entries = sorted(itertools.islice(listing, MAX_LISTED_ENTRIES // 10), key=lambda entry: entry.name)
            listed += len(entries) + 1
            if folder not in folders and any(entry.name in _ENVIRONMENT_MARKS for entry in entries):
                continue
            for entry in entries:
                if entry.name.endswith(".py") and entry.is_file():
                    if count < MAX_NEARBY_FILES and size + entry.stat().st_size <= MAX_NEARBY_BYTES:
                        size, count = size + entry.stat().st_size, count + 1
                        yield entry.path
                elif entry.name.isidentifier() and entry.name not in _NOT_SOURCE and entry.is_dir():
                    waiting.append(entry.path)


class Loader(machinery.SourceFileLoader):
    """Reads a module's source from the snapshot, and keeps its bytecode there."""

    def __init__(self, name: str, path: str, snapshot: CodeSnapshot) -> None:
        super().__init__(name, path)
        self._snapshot = snapshot

    def get_code(self, fullname: str) -> CodeType | None:
        code = super().get_code(fullname)
        # Tracebacks and `inspect` must show the lines that run. With no time stamp, linecache never reads the file.
        text = self.get_source(fullname) or ""
        linecache.cache[self.path] = (len(text), None, [f"{line}\n" for line in text.split("\n")], self.path)
        return code

    def get_data(self, path: str) -> bytes:
        return super().get_data(self._snapshot.copy_of(path) if path == self.path or path.endswith(".pyc") else path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        return super().path_stats(self._snapshot.copy_of(path))

    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        super().set_data(self._snapshot.copy_of(path), data, _mode=_mode)


class _Finder(machinery.FileFinder):
    """Finds the modules of one of the user's folders: first in the snapshot, and then on the disk."""

    def __init__(self, folder: str, snapshot: CodeSnapshot) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self._snapshot = snapshot

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        live, stem = super().find_spec(fullname, target), os.path.join(self.path, fullname.rpartition(".")[2])
        if fullname.partition(".")[0] in _OURS or (live and isinstance(live.loader, machinery.ExtensionFileLoader)):
            return live
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if self._snapshot.has(path):
                loader = Loader(fullname, path, self._snapshot)
                return importlib.util.spec_from_file_location(fullname, path, loader=loader)
        if not live and os.path.isdir(self._snapshot.copy_of(stem)):  # a namespace package that has been deleted
            live = machinery.ModuleSpec(fullname, None)
            live.submodule_search_locations = [stem]
        return live


_active: CodeSnapshot | None = None


def active() -> CodeSnapshot | None:
    """The snapshot that the environment names. From this call on, the process imports from it."""
    global _active
    folder = os.environ.get(VARIABLE) or None
    if folder != (_active and _active.folder):
        _active = CodeSnapshot(folder) if folder else None
        if _finder_for not in sys.path_hooks:
            sys.path_hooks.insert(0, _finder_for)
        for entry in filter(is_users, list(sys.path_importer_cache)):  # a copy, since other threads import too
            sys.path_importer_cache.pop(entry, None)
    return _active


_in_use: list[str] = []


@contextlib.contextmanager
def using(snapshot: CodeSnapshot) -> Iterator[None]:
    """Within the block, this process and its children import from the snapshot. Threads may overlap in it."""
    if not _in_use:
        _in_use.append(os.environ.get(VARIABLE, ""))
    _in_use.append(snapshot.folder)
    os.environ[VARIABLE] = snapshot.folder
    active()
    try:
        yield
    finally:
        _in_use.remove(snapshot.folder)
        os.environ[VARIABLE] = _in_use[-1] if len(_in_use) > 1 else _in_use.pop()
        if not os.environ[VARIABLE]:
            del os.environ[VARIABLE]
        active()
        for path in [path for path in list(linecache.cache) if snapshot.has(path)]:
            linecache.cache.pop(path, None)


def _finder_for(entry: str) -> _Finder:
    folder = os.path.abspath(entry)
    if not (_active and is_users(folder) and (os.path.isdir(folder) or os.path.isdir(_active.copy_of(folder)))):
        raise ImportError("left to Python's own finders")
    return _Finder(folder, _active)
