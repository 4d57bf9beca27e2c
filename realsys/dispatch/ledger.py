"""The state of each prompt of each epoch: waiting, open (drawn, not yet closed), or closed.

Each draw gets the next position. The ledger keeps only the few open positions, and its `RowOrder` keeps a cursor for
each source, so its size does not grow with the dataset.
"""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import Any, Literal, cast

from realsys.dispatch.failures import Suspect, may_retry
from realsys.dispatch.row_order import PromptRef, RowOrder, SourceRows, place_at
from realsys.protocol import LedgerSnapshot

Outcome = Literal["trained", "rejected", "failed"]


class Ledger:
    def __init__(self, order: RowOrder, saved: LedgerSnapshot | None = None) -> None:
        """With `saved`, the order must have been made from `saved["order"]`."""
        self.order = order
        self._cursor = saved["cursor"] if saved else 0
        waiting = saved["waiting"] if saved else []
        self.attempts = {entry[0]: entry[1] for entry in waiting}  # the failed attempts of each open position
        self.places = {entry[0]: PromptRef(*entry[2:]) for entry in waiting}
        self.rewards: dict[int, Sequence[float]] = {}  # of the open positions whose groups have been scored
        self.suspects = {entry[0]: Suspect(*entry[1:]) for entry in saved.get("suspects", [])} if saved else {}
        self._returned = sorted(self.attempts)
        self.counts = dict(saved["counts"]) if saved else {"trained": 0, "rejected": 0, "failed": 0}
        for *place, rewards in saved.get("unobserved", []) if saved else ():
            order.observe(PromptRef(*place), rewards)

    def next_waiting(self) -> int | None:
        """The position that `draw` would give. Positions that were put back come first."""
        if self._returned:
            return self._returned[0]
        return self._cursor if self.order.has_next(sum(self.counts.values()) + len(self.attempts)) else None

    def draw(self) -> int | None:
        if self._returned:
            return heapq.heappop(self._returned)
        if (position := self.next_waiting()) is None or (place := self.order.next()) is None:
            return None
        self.attempts[position], self.places[position] = 0, place
        self._cursor += 1
        return position

    def put_back(self, position: int) -> None:
        self.rewards.pop(position, None)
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
        """The order learns of the rewards only now, so it never counts a group that a resume runs again."""
        del self.attempts[position]
        self.suspects.pop(position, None)
        self.counts[outcome] += 1
        self.order.observe(self.places.pop(position), self.rewards.pop(position, ()))

    def snapshot(self, trained: Sequence[int] = ()) -> LedgerSnapshot:
        """What to resume from once the open positions `trained` have been trained."""
        left = sorted(self.attempts.keys() - set(trained))
        snapshot = LedgerSnapshot(
            cursor=self._cursor,
            waiting=[[position, self.attempts[position], *self.places[position]] for position in left],
            counts={**self.counts, "trained": self.counts["trained"] + len(trained)},
            order=self.order.state(),
        )
        if self.suspects:
            snapshot["suspects"] = [[position, *dataclasses.astuple(each)] for position, each in self.suspects.items()]
        if "sampler" in snapshot["order"]:
            snapshot["unobserved"] = [[*self.places[each], list(self.rewards.get(each, ()))] for each in trained]
        return snapshot


def migrated(saved: LedgerSnapshot, sources: dict[str, SourceRows]) -> LedgerSnapshot:
    """A snapshot of format 1 has a single source, whose cursor is the position, and lists no rows."""
    if "order" in saved:
        return saved
    old = cast(dict[str, Any], saved)
    seed, rows = old["seed"], sources["train"].rows
    waiting = [[position, tries, *place_at(position, "train", rows, seed)] for position, tries in old["waiting"]]
    order = {"seeds": {"train": seed}, "cursors": {"train": old["cursor"]}, "shares": {}, "drawn": {}}
    return cast(LedgerSnapshot, old | {"waiting": waiting, "order": order})
