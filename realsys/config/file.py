"""From a YAML file or a dict, and `key=value` overrides, to a RunConfig whose paths are absolute."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from realsys.config import FORMAT_VERSION, RunConfig
from realsys.config.anchoring import anchor_paths, dataset_places, value_at
from realsys.config.redaction import NOTES, Origin, hidden_values, mask_from_now_on
from realsys.config.relocation import follow_run_folder
from realsys.config.secret_sources import expand_variables, restore_hidden
from realsys.errors import ConfigError
from realsys.limits import MAX_CONFIG_BYTES, TOO_DEEP, config_excess
from realsys.validation import validate

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

# Patterns of the keys that overrides treat specially.
_SOURCE = r"data\.(train|eval)\.[^.]+"
# In these sections a string stands for the path.
_PATH_SECTIONS = (
    rf"({_SOURCE}\.)?(reward\.\d+|workflow)|{_SOURCE}|data\.sampler|trainer\.(advantage|loss)|(models|workflows)\.[^.]+"
)
_PATH_KEYS = rf"model|models\.[^.]+\.path|run_dir|branch_from|replay_of|data\.(train|eval)|{_SOURCE}(\.path)?"
_TEXT_KEYS = rf"(data|{_SOURCE})\.(system_prompt|template)|({_SOURCE}\.)?sampling\.regex"


class _TooLarge(Exception):
    """The message continues a sentence that begins with the config's name."""


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys. PyYAML keeps only the last, which would silently drop a whole section."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Check the size that aliases expand to, before expanding them."""
        if excess := config_excess(node, _node_content):
            raise _TooLarge(excess)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _node_content(node: yaml.Node) -> Any:
    return [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value


def _check_size(settings: Mapping[str, Any]) -> None:
    def content(value: Any) -> Any:
        return (
            list(value.values()) if isinstance(value, Mapping) else list(value) if isinstance(value, tuple) else value
        )

    if excess := config_excess(settings, content):
        raise ConfigError(f"the config {excess}")


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> RunConfig:
    """A config to run: as `read_config` gives it, with its hidden values and environment variables filled in."""
    return filled_in(read_config(source, overrides))


def filled_in(config: RunConfig) -> RunConfig:
    origin, written = config._origin, config.plain()
    settings = expand_variables(restore_hidden(written, origin.files, read_settings), origin)
    if settings != written:
        mask_from_now_on(settings)
        config = validate(RunConfig, settings)
        config._origin = origin
    return config


def read_config(source: ConfigSource, overrides: Iterable[str] = ()) -> RunConfig:
    """Load a config for display, without filling in its secrets' placeholders.

    Paths in a file are relative to that file; those in a dict or an override, to the working directory.
    """
    on_hub: list[Any] = []  # the file's own datasets: a folder in the working directory must not shadow them
    if isinstance(source, Mapping):
        _check_size(source)
        settings = _paths_as_text(copy.deepcopy(dict(source)))
    else:
        path = Path(source).expanduser().absolute()
        settings = {"run_dir": f"runs/{path.stem}", **read_settings(path)}
        settings = follow_run_folder(settings, path)
        anchor_paths(settings, path.parent)
        on_hub = [value_at(*place) for place in dataset_places(settings)]
    origin = _take_origin(settings)
    for override in overrides:
        _apply(settings, override)
    _check_size(settings)
    anchor_paths(settings, Path.cwd(), on_hub)
    config = validate(RunConfig, settings)
    config.run_dir = os.path.abspath(config.run_dir)
    config._origin, plain = origin, config.plain()
    if not isinstance(source, Mapping) and hidden_values(plain) and str(path.resolve()) not in origin.files:
        origin.files.insert(0, str(path.resolve()))
    mask_from_now_on(plain)
    return config


def _take_origin(settings: dict[str, Any]) -> Origin:
    match settings.pop(NOTES, None) or {}:
        case dict(notes) if isinstance(notes.get("files", []), list) and isinstance(notes.get("variables", {}), dict):
            return Origin(files=list(map(str, notes.get("files", []))), variables=notes.get("variables", {}))
    raise ConfigError(f"{NOTES} is written by realsys, and is damaged here; remove it")


def read_settings(path: Path) -> dict[str, Any]:
    if path.is_dir():
        inside = min(path.glob("*.yaml"), default=None)
        raise ConfigError(f"{path} is a folder, and not a config" + (f"; did you mean {inside}?" if inside else ""))
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"the config {path} can't be read: {error.strerror}") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB, which is too large for a config")
    settings = _parse(content, str(path))
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} should hold `key: value` lines, with at least model, data.train and reward")
    if isinstance(version := settings.get("format_version"), int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade realsys"
        )
    return settings


def _parse(content: str | bytes, where: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # PyYAML quotes what it took for an alias or a tag, as it takes a password that begins with * or !.
        problem = re.sub(
            r"(alias|anchor|tag|handle) '.*",
            r"\1 here; text that begins with * & or ! needs quotes",
            f"{error.problem}",
        )
        raise ConfigError(f"{where}{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{where} is not UTF-8 text ({error.reason}, at position {error.position})") from None
    except (_TooLarge, RecursionError) as error:
        raise ConfigError(f"{where} {error if isinstance(error, _TooLarge) else TOO_DEEP}") from None
    except ValueError as error:
        raise ConfigError(f"{where} is not usable YAML: {error}") from None


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        # A bare word may be a secret that was meant to follow `key=`, so echo it only if it looks harmless.
        shown = (
            repr(override)
            if re.fullmatch(r"[\w/.-]*[./][A-Za-z_]+|[\d.e-]{0,6}|[a-z_]{1,6}", override)
            else "an override"
        )
        raise ConfigError(f"{shown} is not of the form key=value, such as trainer.steps=10")
    if key in ("trainer.importance_cap", "trainer.importance.high"):  # one setting, which the file may call either
        key = "trainer.importance.high"
        if isinstance(trainer := settings.get("trainer"), dict):
            settings["trainer"] = {name: value for name, value in trainer.items() if name != "importance_cap"}
    *sections, last = key.split(".")
    parent: Any = settings
    for depth, name in enumerate(sections):
        place = _place_in(parent, name, key)
        section = value_at(parent, place)
        if sections[:depth] == ["workers"] and isinstance(section, int):
            section = {"count": section}
        if name == "reward" and [*sections, last][depth + 1].isdecimal() and isinstance(section, str | dict):
            section = [section]  # one reward is also the first of a list
        if isinstance(section, str) and re.fullmatch(_PATH_SECTIONS, ".".join(sections[: depth + 1])):
            section = {"path": section}
        if not isinstance(section, dict | list | None):
            raise ConfigError(f"{key} can't be set, since {'.'.join(sections[: depth + 1])} is not a section")
        parent[place] = {} if section is None else copy.copy(section)  # copied, since a YAML alias may share it
        parent = parent[place]
    # A path is taken as it is typed: as YAML, `runs/a #2` would lose its end and `007` its zeros.
    by_name = key.startswith("data.") and text.startswith("{")
    is_path = re.fullmatch(_PATH_KEYS, key) and text not in ("", "null") and not by_name
    # So are prompt text and a regex: YAML would parse `{question}` as a mapping, and `[a-f]+` as a list.
    is_text = re.fullmatch(_TEXT_KEYS, key) and text not in ("", "null") and text[0] not in "'\""
    parent[_place_in(parent, last, key)] = text if is_path or is_text else _parse(text, f"the value of {key}")


def _place_in(section: Any, name: str, key: str) -> str | int:
    if not isinstance(section, list):
        return name
    if not name.isdecimal() or int(name) >= len(section):
        raise ConfigError(
            f"{key} can't be set, since a list of {len(section)} is not a section. Its entries count from 0"
        )
    return int(name)


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
