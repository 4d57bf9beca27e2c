"""Sequences in one row of tokens, in which a beginning that they share is stored once.

The row is the tree's tokens in depth-first order: each sequence adds what it does not share with the one before.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Branch(NamedTuple):
    shared: int  # how many of its first tokens the sequence shares with the one before
    length: int  # how many tokens follow


class PrefixTree:
    def __init__(self, branches: Iterable[Branch]) -> None:
        self.branches = list(branches)
        self.size = sum(branch.length for branch in self.branches)
        self.own: list[range] = []  # for each sequence, the rows that it adds
        self.prefixes: list[tuple[range, ...]] = []  # and the rows of its shared tokens
        # For each row: its token's index in its sequences, and the end of the rows that have it in their prefix.
        self.depths, self.ends = np.empty(self.size, np.int32), np.full(self.size, self.size, np.int32)
        path: list[range] = []
        row = 0
        for shared, length in self.branches:
            extra = sum(map(len, path)) - shared
            while extra:
                rows = path.pop()
                kept = max(0, len(rows) - extra)
                self.ends[rows.start + kept : rows.stop] = row
                path += [rows[:kept]] if kept else []
                extra -= len(rows) - kept
            self.prefixes.append(tuple(path))
            self.own.append(range(row, row + length))
            self.depths[row : row + length] = np.arange(shared, shared + length)
            path += [self.own[-1]] if length else []
            row += length

    def rows_of(self, sequence: int) -> list[int]:
        return [row for rows in (*self.prefixes[sequence], self.own[sequence]) for row in rows]

    def path_to(self, row: int) -> list[int]:
        """The rows of a token's prefix, and its own."""
        sequence = bisect.bisect(self.own, row, key=lambda rows: rows.stop)
        return self.rows_of(sequence)[: self.depths[row] + 1]

    def parent(self, sequence: int) -> int:
        """The row of the last shared token, or -1."""
        return self.prefixes[sequence][-1][-1] if self.prefixes[sequence] else -1


def last_rows(ranges: tuple[range, ...], count: int) -> tuple[range, ...]:
    """The last `count` rows of `ranges`, or all if there are fewer."""
    kept: list[range] = []
    for rows in reversed(ranges):
        if count > 0:
            kept.append(rows[-count:])
        count -= len(rows)
    return tuple(reversed(kept))
