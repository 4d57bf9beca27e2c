"""From whom each server on another host fetches a version: the trainer, or a server that has it already."""

import collections
from collections.abc import Container, Hashable, Iterator
from typing import Any

from realsys.protocol import Version

FAN_OUT = 4  # the most that one process feeds at once: about as long to send to these as for one to apply them


class BroadcastTree:
    """The holders multiply with each round, so both the rounds and the trainer's copies grow as a logarithm."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.waiting = collections.deque[Hashable]()
        self._free = collections.deque[Hashable]([None] * FAN_OUT)  # None is the trainer, which is asked last

    def ready(self, members: Container[Hashable]) -> Iterator[tuple[Any, Any]]:
        """The servers that may fetch now, each with its feeder."""
        while self.waiting and self._free:
            if self.waiting[0] not in members:
                self.waiting.popleft()
            elif (feeder := self._free.popleft()) is None or feeder in members:
                yield self.waiting.popleft(), feeder

    def ended(self, server: Hashable, feeder: Hashable, holds: bool) -> None:
        if feeder is None:
            self._free.append(feeder)
        else:
            self._free.appendleft(feeder)
        if holds:
            self._free.extendleft([server] * FAN_OUT)
