"""The generation servers: which version each holds, which loads next, and where a group goes.

Every change to a server's state is followed by `_index`, so neither a lease nor a finished load scans all servers.
"""

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from realsys.dispatch.gate import add_count
from realsys.dispatch.prefix_affinity import PrefixAffinity
from realsys.dispatch.priority_queue import Priority, PriorityQueue
from realsys.protocol import Version

MAX_REFUSALS = 3
_RECENT_ROWS = 16  # for each server


@dataclass(slots=True)
class ServerState:
    url: str
    context: int
    order: int  # of arrival, which breaks ties
    relay: str | None = None  # the endpoint at which other servers can fetch weights from it
    holds: tuple[int, int] | None = None  # the (rollback, number) of its version
    loading: tuple[int, int] | None = None
    refusals: int = 0  # consecutive failed loads; at MAX_REFUSALS it is out of rotation
    draining: bool = False
    gap: float = 0.0  # on the probe, at its last load
    last_chosen: int = 0
    serves: int | None = None  # the number of its version, while it is in rotation


class ServerPool:
    def __init__(self, routing: str = "least_load", waves: bool = True) -> None:
        """Without `waves` all servers load at once, as suits a broadcast: each one holds the trainer up."""
        self._waves = waves
        self.members: dict[Any, ServerState] = {}
        self.target: Version | None = None  # the version that all servers should load
        self.version: int | None = None  # the version at which new leases are made
        self._by_load, self._rollback = routing == "least_load", -1
        self._arrivals, self._choices = itertools.count(), itertools.count(1)
        self._loads: Mapping[Hashable, int] = {}
        self._rotation: dict[int, PriorityQueue] = collections.defaultdict(PriorityQueue)  # by version; no empty queues
        # The servers that lack `target`. Those that take new leases load in waves, so that others keep serving.
        self._queued = PriorityQueue()  # in use, and waiting for a wave
        self._wave = set[Hashable]()  # in use, and loading
        self._unused = set[Hashable]()  # not in use, so they can load at once
        # A restarted server arrives anew, so `order` and `holds` together name the contents of a cache.
        self._affinity = PrefixAffinity(lambda key: (self.members[key].order, self.members[key].holds))
        self._recent = collections.deque[Hashable]()  # the servers of the last rows that had no lease
        self._recent_counts = collections.Counter[Hashable]()

    def add(self, key: Hashable, url: str, context: int, relay: str | None = None) -> None:
        self.members.setdefault(key, ServerState(url, context, next(self._arrivals), relay))
        self._index(key)

    def remove(self, key: Hashable) -> None:
        if key in self.members:
            self._unindex(key)
            del self.members[key]
            self._raise_version()

    def drain(self, key: Hashable, draining: bool) -> None:
        """A server that is to leave gets groups only if no other can take them."""
        self.members[key].draining = draining
        self.rerank(key)

    def set_loads(self, loads: Mapping[Hashable, int]) -> None:
        """Balance by `loads`, the running groups of each server. The caller must `rerank` after changing one."""
        self._loads = loads
        self._index_all()

    def rerank(self, key: Hashable) -> None:
        if (member := self.members.get(key)) and member.serves is not None:
            self._rotation[member.serves].put(key, self._rank(key, self._loads))

    def set_rollback(self, rollback: int) -> None:
        """Servers that hold weights from another rollback count leave the rotation until they load again."""
        if rollback != self._rollback:
            self._rollback, self.target, self.version = rollback, None, None
            self._index_all()

    def set_target(self, version: Version) -> None:
        if version["rollback"] == self._rollback and (not self.target or version["number"] > self.target["number"]):
            self.target = version
            for member in self.members.values():  # a server that is out of rotation gets one try at each version
                member.refusals = min(member.refusals, MAX_REFUSALS - 1)
            self._index_all()

    def next_loads(self) -> list[Any]:
        """The servers that should load `target` now. Of those that serve, at most half load at a time."""
        chosen, self._unused = list(self._unused), set()
        room = max(1, sum(map(len, self._at_least(self.version or 0))) // 2) - len(self._wave)
        for _ in range(min(room, len(self._queued)) if self._waves else len(self._queued)):
            chosen.append(key := self._queued.first()[1])
            self._queued.discard(key)
            self._wave.add(key)
        for key in chosen:
            self.members[key].loading = self._target_key()
        return sorted(chosen, key=lambda key: self.members[key].order)

    def loaded(self, key: Hashable, gap: float) -> None:
        if (member := self.members.get(key)) and member.loading:
            member.holds, member.loading, member.refusals, member.gap = member.loading, None, 0, gap
            self._index(key)
            self._raise_version()

    def refused(self, key: Hashable) -> None:
        if (member := self.members.get(key)) and member.loading:
            member.loading, member.refusals = None, member.refusals + 1
            self._index(key)
            self._raise_version()

    def loads_target(self, key: Hashable) -> bool:
        return key in self.members and self.members[key].loading == self._target_key()

    @property
    def any_serves(self) -> bool:
        return bool(self._rotation)

    @property
    def all_refuse(self) -> bool:
        return bool(self.members) and all(member.refusals >= MAX_REFUSALS for member in self.members.values())

    def gap_at(self, number: int) -> float | None:
        """The largest gap on the probe, once every server in rotation holds version `number` or a later one."""
        if self.version is None or self.version < number:
            return None
        return max((self.members[key].gap for servers in self._at_least(number) for key in servers), default=None)

    def choose(self, oldest: int) -> Hashable:
        """The server for a new lease: one at version `oldest` or later, or None."""
        firsts = [servers.first() for servers in self._at_least(oldest)]
        return self._mark_chosen(min(firsts)[1]) if firsts else None

    def route(
        self,
        oldest: int,
        loads: Mapping[Hashable, int],
        current: Hashable = None,
        avoid: str | None = None,
        prefixes: Sequence[int] = (),
    ) -> Hashable:
        """As `choose`, for a lease that has the server `current`. `loads` must not count that lease.

        It stays there if it can, unless another server has cached more of its prompt's `prefixes`.
        """
        chosen = current
        if not self._can_serve(current, oldest, avoid):
            eligible = [key for servers in self._at_least(oldest) for key in servers]
            eligible = [key for key in eligible if self.members[key].url != avoid] or eligible
            if current in eligible or not eligible:
                return current if eligible else None
            chosen = self._mark_chosen(min(eligible, key=lambda key: self._rank(key, loads)))
        if not prefixes or not self._by_load:
            return chosen
        idlest = min(servers.first() for servers in self._at_least(oldest))[1]
        return self._by_prefix(prefixes, chosen, loads, loads.get(idlest, 0), oldest, avoid)

    def route_without_lease(self, avoid: str | None = None, prefixes: Sequence[int] = ()) -> Hashable:
        """As `route`, for an evaluation's row. Servers take turns, or with `prefixes`, share recent rows evenly."""
        oldest, recent = self.version or 0, self._recent_counts
        if (chosen := self.route(oldest, recent if prefixes else {}, None, avoid)) is None:
            return None
        if prefixes and self._by_load:
            chosen = self._by_prefix(prefixes, chosen, recent, recent[chosen], oldest, avoid)
        self._recent.append(chosen)
        add_count(recent, chosen, 1)
        while len(self._recent) > _RECENT_ROWS * len(self.members):
            add_count(recent, self._recent.popleft(), -1)
        return chosen

    def _by_prefix(
        self,
        prefixes: Sequence[int],
        chosen: Hashable,
        loads: Mapping[Hashable, int],
        least: int,
        oldest: int,
        avoid: str | None,
    ) -> Hashable:
        def load_of(key: Hashable) -> int | None:
            return loads.get(key, 0) if self._may_attract(key, oldest, avoid) else None

        return self._affinity.choose(prefixes, chosen, least, load_of)

    def _can_serve(self, key: Hashable, oldest: int, avoid: str | None) -> bool:
        member = self.members.get(key)
        return member is not None and member.serves is not None and member.serves >= oldest and member.url != avoid

    def _may_attract(self, key: Hashable, oldest: int, avoid: str | None) -> bool:
        """Whether a prompt may go to this server for the sake of its cache."""
        return self._can_serve(key, oldest, avoid) and not self.members[key].draining

    def _mark_chosen(self, key: Hashable) -> Hashable:
        self.members[key].last_chosen = next(self._choices)
        self.rerank(key)
        return key

    def _rank(self, key: Hashable, loads: Mapping[Hashable, int]) -> Priority:
        member = self.members[key]
        load = loads.get(key, 0) if self._by_load else 0
        return member.draining, load, member.last_chosen, member.order

    def _at_least(self, oldest: int) -> list[PriorityQueue]:
        """The servers in rotation at version `oldest` or later, in a queue for each version."""
        return [servers for number, servers in self._rotation.items() if number >= oldest]

    def _target_key(self) -> tuple[int, int] | None:
        return (self._rollback, self.target["number"]) if self.target else None

    def _index(self, key: Hashable) -> None:
        """Put a server into the queues and sets that match its state."""
        self._unindex(key)
        if (member := self.members[key]).refusals >= MAX_REFUSALS:
            return
        if member.holds and member.holds[0] == self._rollback:
            member.serves = member.holds[1]
            self.rerank(key)
        # `version` only rises to the lowest version in use, so `used` stays true when it rises.
        used = member.serves is not None and member.serves >= (self.version or 0)
        behind = self.target and not member.loading and member.holds != self._target_key()
        if used and member.loading:
            self._wave.add(key)
        elif used and behind:
            self._queued.put(key, (member.order,))
        elif behind:
            self._unused.add(key)

    def _unindex(self, key: Hashable) -> None:
        for place in (self._queued, self._wave, self._unused):
            place.discard(key)
        if (number := self.members[key].serves) is not None:
            self.members[key].serves = None
            self._rotation[number].discard(key)
            if not self._rotation[number]:
                del self._rotation[number]

    def _index_all(self) -> None:
        for key in self.members:
            self._index(key)

    def _raise_version(self) -> None:
        self.version = min((each for each in self._rotation if each >= (self.version or 0)), default=self.version)
