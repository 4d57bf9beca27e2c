"""What is said about a version of the weights. The manager and the master handle only this, and need no torch."""

import contextlib
import traceback
from collections.abc import Iterator

from realsys.control.errors import RemoteError, is_error
from realsys.protocol import Version, VersionReplaced, WeightsRefused

Key = tuple[int, int]  # a version's rollback and number


def key_of(version: Version) -> Key:
    return version["rollback"], version["number"]


@contextlib.contextmanager
def refusing(version: Version) -> Iterator[None]:
    """Whatever keeps a version from arriving, on any transport, is a refusal of that version."""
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
