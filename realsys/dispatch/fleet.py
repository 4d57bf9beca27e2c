"""The generation servers: which version each holds, which loads next, and where a group goes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from realsys.weights.version import Version

MAX_REFUSALS = 3


@dataclass
class Member:
    url: str
    context: int
    holds: tuple[int, int] | None = None  # rollback and number
    loading: tuple[int, int] | None = None
    refusals: int = 0  # in a row; at MAX_REFUSALS it is out of rotation
    draining: bool = False
    gap: float = 0.0
    last_chosen: int = 0


class Fleet:
    def __init__(self, routing: str = "least_load") -> None:
        self.members: dict[Hashable, Member] = {}
        self.target: Version | None = None
        self.version: int | None = None  # what new leases are made at
        self._by_load, self._rollback, self._choices = routing == "least_load", -1, 0

    def add(self, key: Hashable, url: str, context: int) -> None:
        self.members.setdefault(key, Member(url, context))

    def remove(self, key: Hashable) -> None:
        self.members.pop(key, None)
        self._raise_version()

    def enter(self, rollback: int) -> None:
        """From here on, weights of any other rollback count are of an abandoned future."""
        if rollback != self._rollback:
            self._rollback, self.target, self.version = rollback, None, None

    def aim(self, version: Version) -> None:
        if version["rollback"] == self._rollback and (not self.target or version["number"] > self.target["number"]):
            self.target = version
            for member in self.members.values():  # one that is out of rotation gets one try at each version
                member.refusals = min(member.refusals, MAX_REFUSALS - 1)

    def next_loads(self) -> list[Hashable]:
        """The servers that should load `target` now. Of those that serve, at most half load at a time."""
        if not self.target:
            return []
        wanted, serving = (self._rollback, self.target["number"]), self._serving(self.version or 0)
        room = max(1, len(serving) // 2) - sum(member.loading is not None for member in serving.values())
        chosen = []
        for key, member in self.members.items():
            behind = member.holds != wanted and not member.loading and member.refusals < MAX_REFUSALS
            if behind and (key not in serving or room > 0):
                room -= key in serving
                member.loading = wanted
                chosen.append(key)
        return chosen

    def loaded(self, key: Hashable, gap: float) -> None:
        if (member := self.members.get(key)) and member.loading:
            member.holds, member.loading, member.refusals, member.gap = member.loading, None, 0, gap
            self._raise_version()

    def refused(self, key: Hashable) -> None:
        if (member := self.members.get(key)) and member.loading:
            member.loading, member.refusals = None, member.refusals + 1
            self._raise_version()

    @property
    def all_refuse(self) -> bool:
        return bool(self.members) and all(member.refusals >= MAX_REFUSALS for member in self.members.values())

    def gap_at(self, number: int) -> float | None:
        """The largest gap on the probe, once every server in rotation holds version `number` or a later one."""
        if self.version is None or self.version < number:
            return None
        return max((member.gap for member in self._serving(number).values()), default=None)

    def route(
        self, oldest: int, loads: Mapping[Hashable, int], current: Hashable = None, avoid: str | None = None
    ) -> Hashable:
        """A server at version `oldest` or later, or None. `current` is kept if it can be, since it has the prefix."""
        fit = self._serving(oldest)
        fit = {key: member for key, member in fit.items() if member.url != avoid} or fit
        if current in fit or not fit:
            return current if fit else None
        key = min(fit, key=lambda key: (fit[key].draining, loads.get(key, 0) * self._by_load, fit[key].last_chosen))
        fit[key].last_chosen = self._choices = self._choices + 1
        return key

    def _serving(self, oldest: int) -> dict[Hashable, Member]:
        return {
            key: member
            for key, member in self.members.items()
            if member.holds
            and member.holds[0] == self._rollback
            and member.holds[1] >= oldest
            and member.refusals < MAX_REFUSALS
        }

    def _raise_version(self) -> None:
        held = [member.holds[1] for member in self._serving(self.version or 0).values() if member.holds]
        self.version = min(held, default=self.version)
