"""The state of each prompt of each epoch: waiting, open (drawn, not yet closed), or closed.

A prompt of an epoch has a position in one endless sequence. The ledger keeps a cursor into that sequence and the
few open positions before the cursor, so its size does not grow with the dataset.
"""

import dataclasses
import functools
import hashlib
import heapq
from collections.abc import Collection, Iterable
from typing import Literal

from realsys.dispatch.failures import Suspect, may_retry
from realsys.protocol import LedgerSnapshot

Outcome = Literal["trained", "rejected", "failed"]


class Ledger:
    def __init__(
        self,
        rows: int,
        *,
        epochs: int | None = None,
        seed: int | None = None,  # None keeps the file's order
        skipped: Iterable[int] = (),
        saved: LedgerSnapshot | None = None,
    ) -> None:
        self._rows, self._seed, self._skipped = rows, saved["seed"] if saved else seed, frozenset(skipped)
        if len(self._skipped) >= rows:
            raise ValueError("a ledger needs a row that can be used")
        self._end = None if epochs is None else epochs * rows
        self._cursor = saved["cursor"] if saved else 0
        # The failed attempts of each open position.
        self.attempts = {entry[0]: entry[1] for entry in saved["waiting"]} if saved else {}
        self.suspects = {entry[0]: Suspect(*entry[1:]) for entry in saved.get("suspects", [])} if saved else {}
        self._returned = sorted(self.attempts)
        self._places: dict[int, tuple[int, int]] = {}  # a cache of `locate`, for open positions
        self.counts = dict(saved["counts"]) if saved else {"trained": 0, "rejected": 0, "failed": 0}

    def locate(self, position: int) -> tuple[int, int]:
        """The epoch and the row."""
        if place := self._places.get(position):
            return place
        epoch, index = divmod(position, self._rows)
        place = epoch, index if self._seed is None else _shuffled(index, self._rows, f"{self._seed}/{epoch}")
        if position in self.attempts:
            self._places[position] = place
        return place

    def next_waiting(self) -> int | None:
        """The position that `draw` would give. Positions that were put back come first."""
        while self._skipped and not self._returned and self.locate(self._cursor)[1] in self._skipped:
            self._cursor += 1
        position = self._returned[0] if self._returned else self._cursor
        return position if self._end is None or position < self._end else None

    def draw(self) -> int | None:
        position = self.next_waiting()
        if position is not None and self._returned:
            heapq.heappop(self._returned)
        elif position is not None:
            self.attempts[position] = 0
            self._cursor += 1
        return position

    def put_back(self, position: int) -> None:
        heapq.heappush(self._returned, position)

    def fail(self, position: int) -> bool:
        """Count a failed attempt. Returns whether it was the last."""
        self.attempts[position] += 1
        if last := not may_retry(self.attempts[position]):
            self.close(position, "failed")
        else:
            self.put_back(position)
        return last

    def close(self, position: int, outcome: Outcome) -> None:
        del self.attempts[position]
        self._places.pop(position, None)
        self.suspects.pop(position, None)
        self.counts[outcome] += 1

    def snapshot(self, trained: Collection[int] = ()) -> LedgerSnapshot:
        """What to resume from once the open positions `trained` have been trained."""
        waiting = [[position, tries] for position, tries in sorted(self.attempts.items()) if position not in trained]
        counts = {**self.counts, "trained": self.counts["trained"] + len(trained)}
        snapshot = LedgerSnapshot(seed=self._seed, cursor=self._cursor, waiting=waiting, counts=counts)
        if self.suspects:
            snapshot["suspects"] = [[position, *dataclasses.astuple(each)] for position, each in self.suspects.items()]
        return snapshot


def _shuffled(index: int, size: int, key: str) -> int:
    """A permutation of range(size) in constant memory: a Feistel network, repeated until the result is in range.

    Checkpoints store positions, so this order is part of their format.
    """
    half = max(4, ((size - 1).bit_length() + 1) // 2)
    mask, rounds = (1 << half) - 1, _rounds(key, half)
    while True:
        left, right = index >> half, index & mask
        for noise in rounds:
            left, right = right, left ^ noise[right]
        if (index := left << half | right) < size:
            return index


@functools.lru_cache(4)
def _rounds(key: str, bits: int) -> list[list[int]]:
    """The Feistel round functions as lookup tables, each with about sqrt(rows) entries."""

    def noise(turn: int, half: int) -> int:
        return int.from_bytes(hashlib.blake2b(f"{key}/{turn}/{half}".encode(), digest_size=8).digest()) % (1 << bits)

    return [[noise(turn, half) for half in range(1 << bits)] for turn in range(4)]
