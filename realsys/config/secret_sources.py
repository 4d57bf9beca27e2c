"""Fills in what a config does not hold itself: environment variables, and values that were hidden when it was saved."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from realsys.config.fingerprints import PLACEHOLDER, fingerprint, placeholder
from realsys.config.redaction import REFERENCE, KeyPath, Origin, is_private, map_text, shell_words
from realsys.errors import ConfigError
from realsys.masking import MASK, add_secrets


def restore_hidden(settings: dict[str, Any], files: list[str], read: Callable[[Path], Any]) -> dict[str, Any]:
    """Replace each placeholder by the value with its fingerprint in `files`. One that was edited since won't match."""
    known: dict[str, Any] | None = None
    missing = []

    def restore(path: KeyPath, text: str) -> Any:
        nonlocal known
        found = PLACEHOLDER.search(text)
        if not found and not (text == MASK and is_private(path)):
            return text
        if known is None:
            known = _by_fingerprint(files, read)
        if found and found[0] == text and (wanted := f"{found['key']}-{found['value']}") in known:
            return known[wanted]
        missing.append(_dotted(path))
        return text

    settings = map_text(settings, restore)
    if missing:
        looked = f", and can't be had from {' or '.join(files)}" if files else ""
        raise ConfigError(
            f"{', '.join(missing)}: hidden when this config was written{looked}. Use the config that the run began "
            f"with, or add: {' '.join(f'{key}=VALUE' for key in missing)}. A VALUE may be '${{env:NAME}}'"
        )
    return settings


def expand_variables(settings: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Replace each `${env:NAME}`, and note in `origin` what stood there."""
    origin.variables = {}

    def expand(path: KeyPath, text: str) -> str:
        names = REFERENCE.findall(text) if is_private(path) else []
        for name in names:
            if not (value := os.environ.get(name)):
                state = "not set" if value is None else "empty"
                raise ConfigError(f"{_dotted(path)} needs the environment variable {name}, which is {state}")
            origin.variables[name] = placeholder(value)
            add_secrets([value] if len(value) >= 8 and not os.path.exists(value) else [])
        if not names:
            return text
        origin.references[path] = text
        return REFERENCE.sub(lambda found: os.environ[found[1]], text)

    return map_text(settings, expand)


def _by_fingerprint(files: list[str], read: Callable[[Path], Any]) -> dict[str, Any]:
    known = {}
    for file in filter(os.path.isfile, files):
        with contextlib.suppress(ConfigError):
            for value in _values(read(Path(file))):
                with contextlib.suppress(TypeError):  # a date, say, which no valid config has
                    known[fingerprint(value)] = value
    return known


def _values(value: Any) -> Iterator[Any]:
    """Every value in a file, also in the forms that validation gives it."""
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    elif isinstance(value, str):
        yield from shell_words(value)
    else:
        yield str(value)


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
