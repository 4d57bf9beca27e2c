"""The fan-out tree of a weight update: a remote server fetches from the trainer, or from a server that has finished."""

import collections
from collections.abc import Container, Hashable, Iterator
from typing import Any

from realsys.protocol import Version

FAN_OUT = 4  # receivers per sender at a time: sending to this many takes about as long as one takes to load


class BroadcastTree:
    """Each finished server becomes a sender, so the rounds and the trainer's uploads grow as log(servers)."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.waiting = collections.deque[Hashable]()
        # A sender is listed once for each receiver that it has room for. None is the trainer, which is used last.
        self._free = collections.deque[Hashable]([None] * FAN_OUT)

    def ready(self, members: Container[Hashable]) -> Iterator[tuple[Any, Any]]:
        """The servers that may fetch now, each with the sender to fetch from."""
        while self.waiting and self._free:
            if self.waiting[0] not in members:
                self.waiting.popleft()
            elif (sender := self._free.popleft()) is None or sender in members:
                yield self.waiting.popleft(), sender

    def ended(self, server: Hashable, sender: Hashable, succeeded: bool) -> None:
        """`server` has finished its fetch from `sender`. If that succeeded, it becomes a sender too."""
        if sender is None:
            self._free.append(sender)
        else:
            self._free.appendleft(sender)
        if succeeded:
            self._free.extendleft([server] * FAN_OUT)
