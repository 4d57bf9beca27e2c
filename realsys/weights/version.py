"""What is said about a version of the weights. The manager and the master handle only this, and need no torch."""

from typing import TypedDict

from realsys.errors import RealsysError


class WeightsRefused(RealsysError):
    """What arrived is not the version that the trainer published. The server keeps its old one."""


class ProbeMismatch(RealsysError):
    """Server and trainer compute different log-probabilities from the same weights."""


class Version(TypedDict):
    number: int
    rollback: int  # numbers are used again after a rollback; this count is not
    path: str
    checksums: dict[str, int]
    # A short fixed sequence, and the trainer's log-probability of each token after the first.
    probe_ids: list[int]
    probe_logprobs: list[float]
