"""Coordinates a group with `together=True`. When one rank fails, all ranks stop, and all restart together."""

import asyncio
from typing import Any


class RankRendezvous:
    def __init__(self, count: int) -> None:
        # By index: set when a rank has failed, so the rank at that index must stop.
        self.must_restart = [asyncio.Event() for _ in range(count)]
        self._cleared = asyncio.Barrier(count)
        self._offer: asyncio.Future[Any] = asyncio.Future()

    async def exchange(self, offer: Any) -> Any:
        """Wait for the value that one rank offers after each (re)start, such as the rendezvous address."""
        if offer is not None and not self._offer.done():
            self._offer.set_result(offer)
        return await asyncio.shield(self._offer)

    def restart_all(self) -> None:
        for event in self.must_restart:
            event.set()

    async def wait_until_all_stopped(self, index: int) -> None:
        """A barrier: returns once every rank's old process is gone."""
        self.must_restart[index].clear()
        self._offer.cancel()
        self._offer = asyncio.Future()
        await self._cleared.wait()
