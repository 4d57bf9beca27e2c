"""A version's metadata and errors. The manager and the master use only this module, so they need no torch."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from realsys.control.errors import RemoteError, is_error
from realsys.protocol import Shard, Version, VersionReplaced, WeightsRefused

Key = tuple[int, int]  # a version's rollback and number


def key_of(version: Version) -> Key:
    return version["rollback"], version["number"]


def version_of(key: Key, shards: list[Shard]) -> dict[str, Any]:
    """The fields of `Version`, except the probe's."""
    return {"rollback": key[0], "number": key[1], "shards": shards}


@contextlib.contextmanager
def refusing(version: Version) -> Iterator[None]:
    """Turn any transport's failure to deliver `version` into WeightsRefused."""
    try:
        yield
    except (WeightsRefused, OSError, RemoteError) as error:
        _drop_locals(error)
        reason = error.message if isinstance(error, RemoteError) else error
        kind = VersionReplaced if is_error(error, VersionReplaced) else WeightsRefused
        raise kind(f"version {version['number']} is refused: {reason}") from None


def _drop_locals(error: BaseException | None) -> None:
    """A traceback would keep the refused copy in memory, and the next attempt needs that room."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
