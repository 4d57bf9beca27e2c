"""The tree of a weight update: a server fetches through its ancestors, which pass each block on as it arrives."""

from collections.abc import Hashable

FAN_OUT = 2  # a level adds only a block's latency, while each child adds a whole update to what its parent sends


class BroadcastTree:
    """Servers fill it level by level, in the order in which they begin to load. The root is the trainer."""

    def __init__(self) -> None:
        self._servers: list[Hashable] = []
        self._positions: dict[Hashable, int] = {}

    def route(self, server: Hashable) -> list[Hashable]:
        """The server's ancestors, nearest first. It keeps its position on a retry, so requests never go in a circle."""
        if server not in self._positions:
            self._positions[server] = len(self._servers)
            self._servers.append(server)
        position, ancestors = self._positions[server], []
        while (position := position // FAN_OUT - 1) >= 0:
            ancestors.append(self._servers[position])
        return ancestors
