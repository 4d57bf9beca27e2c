"""What is said about a version of the weights. The manager and the master handle only this, and need no torch."""

import contextlib
from collections.abc import Iterator
from typing import NotRequired, TypedDict

from realsys.control.errors import RemoteError
from realsys.errors import RealsysError


class WeightsRefused(RealsysError):
    """What arrived is not the version that the trainer published. The server keeps its old one."""


class ProbeMismatch(RealsysError):
    """Server and trainer compute different log-probabilities from the same weights."""


class Version(TypedDict):
    number: int
    rollback: int  # numbers are used again after a rollback; this count is not
    path: str  # on the trainer's host
    source: str  # the endpoint that sends it to other hosts
    relay: NotRequired[str]  # that of a server which has it, and is to be asked first
    checksums: str  # one digest of all the tensors, with their names and shapes
    # A short fixed sequence, and the trainer's log-probability of each token after the first.
    probe_ids: list[int]
    probe_logprobs: list[float]


@contextlib.contextmanager
def refusing(version: Version) -> Iterator[None]:
    """Whatever keeps a version from arriving, in a file or on the network, is a refusal of that version."""
    try:
        yield
    except (WeightsRefused, OSError, RemoteError) as error:
        reason = error.message if isinstance(error, RemoteError) else error
        raise WeightsRefused(f"version {version['number']} is refused: {reason}") from None
