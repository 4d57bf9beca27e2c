"""Makes the paths in a config's settings absolute, before validation."""

import os
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from realsys.config.data import could_be_on_hub, names_function
from realsys.loading import anchor_spec


def anchor_paths(settings: dict[str, Any], folder: Path, on_hub: Container[Any] = ()) -> None:
    """Make the paths absolute. What has the wrong type is left for validation to name."""

    def absolute(path: str) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))

    def model(name: str) -> str:
        return absolute(name) if os.path.exists(absolute(name)) or name.startswith((".", "~")) else name

    def dataset(name: str) -> str:
        if names_function(name) and not os.path.exists(absolute(name)):
            return spec(name)
        # If the first part of the name is a local folder, treat the name as a local path, even if no such file exists.
        remote = could_be_on_hub(name) and (name in on_hub or not os.path.isdir(absolute(os.path.dirname(name))))
        return name if remote else absolute(name)

    def spec(name: str) -> str:
        return anchor_spec(name, folder)

    places: list[tuple[Any, Any, Callable[[str], str]]] = [(settings, "run_dir", absolute), (settings, "model", model)]
    places += [(section, key, dataset) for section, key in dataset_places(settings)]
    for section, name in _entries(settings.get("models")):
        places += [(section, name, model), (section[name], "path", model)]
    places += [(settings, key, absolute) for key in ("branch_from", "replay_of")]
    places += [(settings.get("server"), "python", lambda name: absolute(name) if os.sep in name else name)]
    places += [(section, key, spec) for section, key in _spec_places(settings)]
    for section, key in _workflows(settings):
        if value_at(section, key, "path") == "agent" and value_at(section, key, "args", "command"):
            section[key]["args"].setdefault("cwd", ".")
            places.append((section[key]["args"], "cwd", absolute))
    for section, key, resolve in places:
        if isinstance(value := value_at(section, key), str):
            section[key] = resolve(value)


def _spec_places(settings: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Where a `file.py:name` may stand: a section or list, and its key there."""
    yield settings.get("rollout"), "should_accept"
    yield from ((workers[name], "class") for workers, name in _entries(settings.get("workers")))
    places = [(settings.get("data"), "sampler"), *((settings.get("trainer"), key) for key in ("advantage", "loss"))]
    for owner in [settings, *_sources(settings)]:
        places += [(owner, "reward"), *_entries(value_at(owner, "reward"))]
    for section, key in places:
        yield from ((section, key), (value_at(section, key), "path"))
    for section, key in _workflows(settings):
        yield from ((section, key), (value_at(section, key), "path"))
        args = value_at(section, key, "args")
        yield from ((args, name) for name in ("tools", "environment", "agent"))
        yield from _entries(value_at(args, "tools"))
    for source in _sources(settings):
        if value_at(source, "path") == "realsys.environments.verifiers:rows":
            yield value_at(source, "args"), "environment"


def _workflows(settings: dict[str, Any]) -> list[tuple[Any, Any]]:
    return [*((owner, "workflow") for owner in [settings, *_sources(settings)]), *_entries(settings.get("workflows"))]


def _sources(settings: dict[str, Any]) -> list[Any]:
    return [section[name] for key in ("train", "eval") for section, name in _entries(value_at(settings, "data", key))]


def dataset_places(settings: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    for key in ("train", "eval"):
        yield settings.get("data"), key
        yield from _entries(value_at(settings, "data", key))
    yield from ((source, "path") for source in _sources(settings))


def _entries(section: Any) -> list[tuple[Any, Any]]:
    keys = range(len(section)) if isinstance(section, list) else section if isinstance(section, dict) else ()
    return [(section, key) for key in keys]


def value_at(value: Any, *keys: Any) -> Any:
    for key in keys:
        listed = isinstance(value, list) and isinstance(key, int)
        value = value[key] if listed else value.get(key) if isinstance(value, dict) else None
    return value
