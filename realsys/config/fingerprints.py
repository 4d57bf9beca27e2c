"""Placeholders for hidden values. Equal values get equal ones, yet a placeholder gives nothing away.

A plain hash would let anyone test guesses at a weak password. So the hash is keyed, with a random key that stays in
the user's home folder.
"""

import contextlib
import functools
import hmac
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

PLACEHOLDER = re.compile(r"\(hidden (?P<key>[0-9a-f]{4})-(?P<value>[0-9a-f]{12})(?: at [^\s()]+)?\)")


def private_folder() -> Path:
    """The user's private state folder, with mode 0700. Raises OSError."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "realsys")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def fingerprint(value: Any) -> str:
    """A keyed hash of `value`. The first four digits identify the key, so a new key is not mistaken for a new value."""
    key = _key()
    digest = hmac.digest(key, json.dumps(value, sort_keys=True).encode(), "sha256")
    return f"{hmac.digest(key, b'', 'sha256').hex()[:4]}-{digest.hex()[:12]}"


def placeholder(value: Any, place: str = "") -> str:
    return f"(hidden {fingerprint(value)}{f' at {place}' if place else ''})"


@functools.cache
def _key() -> bytes:
    key = os.urandom(32)
    with contextlib.suppress(OSError):  # without a home to write to, the key lasts as long as this process
        path = private_folder() / "fingerprint-key"
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(key)
                with contextlib.suppress(FileExistsError):  # another run was first
                    os.link(draft.name, path)
        return path.read_bytes() or key
    return key
