"""A priority queue whose keys can be ranked anew or removed, in amortised logarithmic time."""

import heapq
import itertools
from collections.abc import Hashable, Iterator

Priority = tuple[int, ...]
_HeapEntry = tuple[Priority, int, Hashable]  # the serial number breaks ties, so keys are never compared


class PriorityQueue:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _HeapEntry] = {}
        self._heap: list[_HeapEntry] = []  # outdated entries stay here until they reach the top
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._entries)

    def put(self, key: Hashable, rank: Priority) -> None:
        entry = self._entries[key] = rank, next(self._numbers), key
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def first(self) -> tuple[Priority, Hashable]:
        """The lowest rank, and its key. The queue must not be empty."""
        while self._entries.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
        rank, _, key = self._heap[0]
        return rank, key
