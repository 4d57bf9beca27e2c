"""The two rules that bound staleness: how many groups may start, and which ones a step may take."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_staleness: int
    max_concurrent: int | None = None
    steps: int | None = None

    @property
    def window(self) -> int:
        """The most groups that can be running at once."""
        return min(self.max_concurrent or 1 << 62, (self.max_staleness + 1) * self.batch_size)


@dataclass
class Lease:
    id: str
    position: int
    version: int  # no token of it may be older
    due: int  # the last step that may train it
    worker: Hashable
    server: Hashable
    finished: bool = False


def capacity(limits: Limits, version: int, accepted: int, running: int) -> int:
    """How many new groups may start. `accepted` counts every group kept so far, trained ones too."""
    horizon = min(limits.max_staleness + version + 1, limits.steps or 1 << 62)
    return max(0, min(limits.window - running, horizon * limits.batch_size - accepted - running))


def choose_batch(step: int, size: int, leases: Collection[Lease]) -> list[Lease] | None:
    """The finished groups due soonest, if each of the others can still be trained by the step it is due."""
    batch = sorted((lease for lease in leases if lease.finished), key=lambda lease: (lease.due, lease.position))[:size]
    if len(batch) < size:
        return None
    taken = {lease.id for lease in batch}
    left = sorted(lease.due for lease in leases if lease.id not in taken)
    return batch if all(count <= (due - step) * size for count, due in enumerate(left, 1)) else None
