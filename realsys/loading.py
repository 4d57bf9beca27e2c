"""Loading a user's class or function from `module:name` or `file.py:name`."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
import zlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from realsys.errors import ConfigError, suggestion
from realsys.snapshot import CodeSnapshot, Loader, active, is_users, users_files

# Folders added to `sys.path` only for users' files. They come last, so a user's `token.py` shadows no other module.
borrowed_folders: set[str] = set()


def split_spec(spec: str) -> tuple[str, str]:
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise ConfigError(f"{spec!r} is not of the form module:name or file.py:name")
    return source, name


def anchor_spec(spec: str, folder: str | os.PathLike[str]) -> str:
    """Make the file of a `file.py:name` spec absolute; any other spec comes back as it is."""
    source, _, name = spec.rpartition(":")
    if not source.endswith(".py"):
        return spec
    return f"{os.path.abspath(os.path.join(folder, os.path.expanduser(source)))}:{name}"


def sources_of(specs: Iterable[str]) -> list[str]:
    """The module, or the absolute file, of each spec. The names of built-ins are left out."""
    return [source for spec in specs if (source := anchor_spec(spec, ".").rpartition(":")[0])]


def load_object(spec: str) -> Any:
    """Import what `spec` names. Whatever the user's module raises is passed on unchanged."""
    source, name = split_spec(spec)
    found: Any = _import(source, active())
    for part in name.split("."):
        if not hasattr(found, part):
            public = [key for key in dir(found) if not key.startswith("_")]
            raise ConfigError(f"{source} has no {name!r}{suggestion(part, public)}")
        found = getattr(found, part)
    return found


def accepted_arguments(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments in `offered` that `function` accepts."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _import(source: str, snapshot: CodeSnapshot | None) -> ModuleType:
    locate = snapshot.locate if snapshot else str
    if is_file := source.endswith(".py"):
        folder, name = os.path.split(os.path.abspath(source))
        source = os.path.join(locate(folder), name)
        _add_to_sys_path(locate(folder))
    else:
        with contextlib.suppress(FileNotFoundError):  # the working directory has been deleted
            _add_to_sys_path(os.getcwd())
    for folder in snapshot.search_path() if snapshot else ():
        _add_to_sys_path(locate(folder))
    modules, folders = set(sys.modules), set(sys.path)
    module = _import_file(source, snapshot) if is_file else importlib.import_module(source)
    if snapshot and not source.startswith(("realsys.", "realsys_workers.")):
        # Add what parsing the source missed: modules imported by a computed name, and folders added to `sys.path`.
        added = [each for each in (os.path.abspath(new) for new in sys.path if new not in folders) if is_users(each)]
        files = users_files(sys.modules.keys() - modules).values()
        snapshot.follow([file for file in files if added or not snapshot.has(file)], added, [])
    return module


def _add_to_sys_path(folder: str) -> None:
    """Append `folder` to `sys.path`, so that a user's file can import the files beside it, as a script can."""
    if folder not in sys.path:
        sys.path.append(folder)
        borrowed_folders.add(folder)


def _import_file(path: str, snapshot: CodeSnapshot | None) -> ModuleType:
    if not (snapshot and snapshot.has(path)) and not os.path.isfile(path):
        raise ConfigError(f"there is no file {path}")
    # The module gets a generated name, since a file such as math.py would otherwise replace a module in use.
    name = f"_realsys_file_{zlib.crc32(os.fsencode(path)):08x}"
    if name not in sys.modules:
        loader = Loader(name, path, snapshot) if snapshot and snapshot.has(path) else None
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
