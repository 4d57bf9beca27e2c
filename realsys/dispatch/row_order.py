"""The order in which a run draws its training rows: each source's epochs, interleaved by the sources' weights."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from realsys.config.data import MAX_SOURCES
from realsys.protocol import OrderState


class PromptRef(NamedTuple):
    """A prompt of an epoch. Each source counts its own epochs and rows."""

    epoch: int
    row: int
    source: str


@dataclass(frozen=True)
class SourceRows:
    rows: int
    skipped: frozenset[int] = frozenset()  # the rows whose prompts are too long
    weight: float | None = None
    seed: int | None = None  # None keeps the file's order

    @property
    def usable(self) -> int:
        return 0 if self.weight == 0 else self.rows - len(self.skipped)


class RowOrder(Protocol):
    error: str | None  # why no more rows can be drawn, although the data has not ended

    def has_next(self, drawn: int) -> bool:
        """Whether the run's epochs allow another row, after `drawn` in all."""

    def next(self) -> PromptRef | None:
        """None after an error."""

    def observe(self, place: PromptRef, rewards: Sequence[float]) -> None:
        """A prompt has been trained, rejected or given up."""

    def state(self) -> OrderState: ...


class Mixture:
    """Draws from the source that is furthest behind its share, so that every stretch of draws has about the shares.

    Without weights the shares follow the sizes, and an epoch has each row once. With weights an epoch has as many
    prompts, and a source begins its next pass whenever it runs out.
    """

    error: str | None = None

    def __init__(self, sources: dict[str, SourceRows], epochs: int | None, saved: OrderState | None = None) -> None:
        self._sources, self._epochs = sources, epochs
        self._weighted = any(each.weight is not None for each in sources.values())
        self._shares = {
            name: each.usable if not self._weighted else 1 if each.weight is None else each.weight
            for name, each in sources.items()
            if each.usable
        }
        if not self._shares:
            raise ValueError("no source has a row that can be used")
        self._epoch_size = sum(each.usable for each in sources.values())
        # Cursors map to rows through the seeds, so a resumed run keeps those.
        self._seeds = {name: each.seed for name, each in sources.items()} | (saved["seeds"] if saved else {})
        self._cursors = dict.fromkeys(sources, 0) | (saved["cursors"] if saved else {})
        # Counted anew when the shares change. Otherwise a source would make up for its earlier, smaller share.
        same_shares = saved and saved["shares"] == self._shares
        self._drawn = dict(saved["drawn"]) if saved and same_shares else dict.fromkeys(self._shares, 0)

    def has_next(self, drawn: int) -> bool:
        if self._weighted:
            return self._epochs is None or drawn < self._epochs * self._epoch_size
        return any(map(self._has_rows, self._shares))

    def next(self) -> PromptRef:
        name = min(
            filter(self._has_rows, self._shares), key=lambda each: (self._drawn[each] + 0.5) / self._shares[each]
        )
        place = self._at_cursor(name)
        self._cursors[name] += 1
        self._drawn[name] += 1
        return place

    def observe(self, place: PromptRef, rewards: Sequence[float]) -> None:
        """The order does not depend on rewards."""

    def state(self) -> OrderState:
        return OrderState(
            seeds=dict(self._seeds), cursors=dict(self._cursors), shares=dict(self._shares), drawn=dict(self._drawn)
        )

    def _has_rows(self, name: str) -> bool:
        epoch = self._at_cursor(name).epoch
        return self._weighted or self._epochs is None or epoch < self._epochs

    def _at_cursor(self, name: str) -> PromptRef:
        """The source's next usable row. The cursor moves past skipped ones."""
        source, seed = self._sources[name], self._seeds[name]
        while (place := place_at(self._cursors[name], name, source.rows, seed)).row in source.skipped:
            self._cursors[name] += 1
        return place


@functools.lru_cache(1024)
def place_at(cursor: int, source: str, rows: int, seed: int | None) -> PromptRef:
    """A source's epochs are one endless sequence. Checkpoints store cursors into it, so it is part of their format."""
    epoch, index = divmod(cursor, rows)
    key = f"{seed}/{epoch}" if source == "train" else f"{seed}/{source}/{epoch}"
    return PromptRef(epoch, index if seed is None else _shuffled(index, rows, key), source)


def _shuffled(index: int, size: int, key: str) -> int:
    """A permutation of range(size) in constant memory: a Feistel network, repeated until the result is in range."""
    half = max(4, ((size - 1).bit_length() + 1) // 2)
    mask, rounds = (1 << half) - 1, _rounds(key, half)
    while True:
        left, right = index >> half, index & mask
        for noise in rounds:
            left, right = right, left ^ noise[right]
        if (index := left << half | right) < size:
            return index


@functools.lru_cache(2 * MAX_SOURCES)
def _rounds(key: str, bits: int) -> list[list[int]]:
    """The Feistel round functions as lookup tables, each with about sqrt(rows) entries."""

    def noise(turn: int, half: int) -> int:
        return int.from_bytes(hashlib.blake2b(f"{key}/{turn}/{half}".encode(), digest_size=8).digest()) % (1 << bits)

    return [[noise(turn, half) for half in range(1 << bits)] for turn in range(4)]
