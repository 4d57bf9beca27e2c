"""The workers of a group that belong together. They live in rounds: when one fails, all end, and all begin again."""

import asyncio
from typing import Any


class RankRendezvous:
    def __init__(self, count: int) -> None:
        self.ousted = [asyncio.Event() for _ in range(count)]  # by index: another has failed in this round
        self._cleared = asyncio.Barrier(count)
        self._offer: asyncio.Future[Any] = asyncio.Future()

    async def meet(self, offer: Any) -> Any:
        """What one of them offers in this round, such as the address at which they are to find each other."""
        if offer is not None and not self._offer.done():
            self._offer.set_result(offer)
        return await asyncio.shield(self._offer)

    def oust_all(self) -> None:
        for event in self.ousted:
            event.set()

    async def regroup(self, index: int) -> None:
        """Returns once no process of the round is left."""
        self.ousted[index].clear()
        self._offer.cancel()
        self._offer = asyncio.Future()
        await self._cleared.wait()
