"""Checks a checkpoint for damage, and for files that the user has added."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError
from realsys.manifest import MANIFEST, Checksums, Manifest, additions, differences, entries, read_manifest
from realsys.runs.folder import checkpoint_format_1 as format_1

FORMAT_VERSION = 2  # format 1 has no manifest
STATE = "trainer/state.json"

Damage = dict[str, str]  # what is wrong, by the path within the checkpoint
Compare = Callable[[Path, Manifest], Damage]


def by_checksums(trust_mtime: bool = False) -> Compare:
    """`trust_mtime` skips files whose size and time are unchanged. Before training on a checkpoint, read them all."""
    return functools.partial(differences, checksums=Checksums(), trust_mtime=trust_mtime)


def find_state(folder: Path) -> dict[str, Any] | None:
    """A checkpoint's state, or None if it is missing or damaged.

    A later release's format raises ConfigError instead.
    """
    try:
        state = json.loads((folder / STATE).read_bytes())
        is_later = state["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if is_later:
        raise ConfigError(
            f"{folder} has format {state['format_version']}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade realsys"
        )
    return state if isinstance(state.get("step"), int) else None


class Inspection:
    """The result of checking one checkpoint.

    `compare` finds the files that differ from a manifest.
    """

    def __init__(self, folder: Path, compare: Compare) -> None:
        self.folder, self.state = folder, find_state(folder)
        self.manifest: Manifest = read_manifest(folder) or {}
        self.damage: Damage
        if self.manifest:
            self.damage = compare(folder, self.manifest)
        elif not self.state:
            self.damage = {STATE: _unreadable(folder / STATE)}
        elif self.state["format_version"] == 1:
            self.damage = format_1.damage(folder, self.state)
        else:
            self.damage = {MANIFEST: _unreadable(folder / MANIFEST)}
        if not self.damage and not self.state:
            self.damage = {STATE: _unreadable(folder / STATE)}

    @property
    def names(self) -> list[str]:
        """The names of the files that realsys wrote."""
        return list(self.manifest) or [name for name in entries(self.folder) if format_1.is_ours(name)]

    @property
    def has_additions(self) -> bool:
        return bool(additions(self.folder, self.manifest or format_1.untouched(self.folder, STATE)))

    @property
    def is_only_edited(self) -> bool:
        """Whether all that differs is well-formed text, such as a generation config that the user has adjusted."""
        return all(_is_edit(self.folder, name) for name in self.damage)

    def __str__(self) -> str:
        return "; ".join(f"{self.folder / name} {fault}" for name, fault in self.damage.items())


def check_model(folder: Path) -> str | None:
    """Refuse a damaged checkpoint whose model is about to be loaded. Returns a warning if the model itself is sound."""
    if not (folder / MANIFEST).exists() and not (folder / STATE).exists():
        return None
    found = Inspection(folder, by_checksums())
    if any(not name.startswith("trainer/") and not _is_edit(folder, name) for name in found.damage):
        raise ConfigError(
            f"the checkpoint is damaged: {found}. Choose another checkpoint. If the change is yours, copy the model "
            "without its trainer/ folder, and give the copy as `model`"
        )
    return f"warning: not as it was written: {found}" if found.damage else None


def _is_edit(folder: Path, name: str) -> bool:
    if not re.fullmatch(r"(?!trainer/).*\.(json|jinja|txt)", name) or not (folder / name).is_file():
        return False
    return format_1.text_fault(folder / name) is None


def _unreadable(path: Path) -> str:
    return "is damaged" if os.path.lexists(path) else "is missing"
