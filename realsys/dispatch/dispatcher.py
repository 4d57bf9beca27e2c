"""Leases, from the ledger through the gate to a step's batch. It does no I/O and reads no clock."""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, TypedDict

from realsys.dispatch.fleet import Fleet
from realsys.dispatch.gate import Lease, Limits, capacity, choose_batch
from realsys.dispatch.ledger import MAX_ATTEMPTS, Ledger, Snapshot

FEW_GROUPS = 4
_REJECTERS = ", so nothing is trained. Look at rollout.should_accept, rollout.reject_equal (dapo) and the workflow"


class Report(TypedDict):
    """What a rollout worker hands in. The tokens stay with it."""

    outcome: Literal["finished", "rejected", "failed"]
    oldest: int | None  # the version of its oldest token
    failed_episodes: int
    error: str | None


class Batch(TypedDict):
    step: int
    groups: list[dict[str, Any]]  # id, worker, epoch, row; none once the run is complete
    ledger: Snapshot  # as it will be once the step is made
    # Since the batch before:
    closed: dict[str, list[list[int]]]  # the epoch and row of those rejected, and of those given up as failed
    failed_episodes: int


class Dispatcher:
    """One timeline, from after `step`. Lease ids start with `prefix`, so that those of another are never believed."""

    def __init__(self, limits: Limits, ledger: Ledger, fleet: Fleet, step: int, prefix: str) -> None:
        self.limits, self.ledger, self.fleet = limits, ledger, fleet
        self.step = step  # the last one that has taken its batch
        self.leases: dict[str, Lease] = {}  # running or finished
        self.hopeless: str | None = None  # why the run should stop
        self._batch: Batch | None = None
        self._taken: list[Lease] = []
        self._spent: list[Lease] = []
        self._ids = (f"{prefix}-{number}" for number in itertools.count())
        self._turns, self._last_turn = itertools.count(), dict[Hashable, int]()
        self._closed: dict[str, list[list[int]]] = {"rejected": [], "failed": []}
        self._failed_episodes = self._failures_in_a_row = self._rejections_in_a_row = 0
        self._last_error: str | None = None

    def lease(self, workers: Sequence[Hashable]) -> list[Lease]:
        """Start as many groups as the gate admits, each on the least busy of `workers`."""
        if (version := self.fleet.version) is None or not workers or self.hopeless:
            return []
        running = [lease for lease in self.leases.values() if not lease.finished]
        accepted = self.step * self.limits.batch_size + len(self.leases) - len(running)
        busy, loads, made = collections.Counter(lease.worker for lease in running), self._loads(), []
        for _ in range(capacity(self.limits, version, accepted, len(running))):
            if (server := self.fleet.route(version, loads)) is None or (position := self.ledger.draw()) is None:
                break
            # Equals take turns, or one that rejects all it gets would be given every replacement.
            worker = min(workers, key=lambda worker: (busy[worker], self._last_turn.get(worker, -1)))
            self._last_turn[worker] = next(self._turns)
            made.append(
                Lease(next(self._ids), position, version, version + 1 + self.limits.max_staleness, worker, server)
            )
            busy[worker] += 1
            loads[server] += 1
        self.leases.update((lease.id, lease) for lease in made)
        return made

    def route(self, lease_id: str | None, avoid: str | None = None) -> Hashable:
        """The server for a lease's next request, or for one outside the gate. None while there is none."""
        if lease := self.leases.get(lease_id or ""):
            server = self.fleet.route(lease.version, self._loads(), lease.server, avoid)
            lease.server = lease.server if server is None else server
            return server
        return self.fleet.route(self.fleet.version or 0, {}, None, avoid)

    def hand_in(self, lease_id: str, report: Report) -> None:
        if (lease := self.leases.get(lease_id)) is None or lease.finished:
            return
        self._failed_episodes += report["failed_episodes"]
        outcome, error = report["outcome"], report["error"]
        if outcome == "finished" and report["oldest"] is not None and report["oldest"] < lease.version:
            outcome, error = "failed", f"a server at version {report['oldest']} served a lease of {lease.version}"
        if outcome == "finished":
            lease.finished, self._failures_in_a_row, self._rejections_in_a_row = True, 0, 0
            return
        self._spent.append(self.leases.pop(lease_id))
        place = list(self.ledger.locate(lease.position))
        if outcome == "rejected":
            self.ledger.close(lease.position, "rejected")
            self._closed["rejected"].append(place)
            self._rejections_in_a_row += 1
            if self._rejections_in_a_row >= max(200, 10 * self.limits.window):
                self.hopeless = f"the last {self._rejections_in_a_row} groups were all rejected{_REJECTERS}"
            return
        if self.ledger.fail(lease.position):
            self._closed["failed"].append(place)
        self._failures_in_a_row, self._last_error = self._failures_in_a_row + 1, error
        # A returned row goes out first, so a window of bad rows could fail this often between two good ones.
        if self._failures_in_a_row >= MAX_ATTEMPTS * max(FEW_GROUPS, self.limits.window):
            self._give_up()

    def lose(self, worker: Hashable) -> None:
        """A rollout worker has gone, and its tokens with it. That is no fault of the rows."""
        self._last_turn.pop(worker, None)
        self._return(lease.id for lease in list(self.leases.values()) if lease.worker == worker)

    def take(self, step: int) -> Batch | None:
        """The batch of `step`, or None while it must wait. Asking for a step says that the one before is made."""
        if self._batch and step == self.step:
            return self._batch
        if step != self.step + 1:
            raise ValueError(f"step {step} can't follow step {self.step}")
        for lease in self._taken:
            self.ledger.close(lease.position, "trained")
        self._spent += self._taken
        self._batch, self._taken = None, []
        if self.limits.steps is not None and step > self.limits.steps:
            return self._describe(step, [])
        leases = list(self.leases.values())
        chosen = choose_batch(step, self.limits.batch_size, leases)
        if chosen is None and self.ledger.next_waiting() is None and all(lease.finished for lease in leases):
            chosen = leases  # the end of the last epoch
            if self._failures_in_a_row >= (MAX_ATTEMPTS * FEW_GROUPS if leases or self.step else 1):
                self._give_up()
            elif not leases and not self.step:
                self.hopeless = f"every group was rejected{_REJECTERS}"
        if chosen is None or self.hopeless:
            return None
        if not chosen:
            return self._describe(step, [])
        self.step, self._taken = step, [self.leases.pop(lease.id) for lease in chosen]
        self._batch = self._describe(step, chosen)
        self._closed, self._failed_episodes = {"rejected": [], "failed": []}, 0
        return self._batch

    def give_back(self, step: int, missing: Sequence[str]) -> None:
        """The step was not made, since the samples of some of its groups could not be had."""
        if self._batch and step == self.step and set(missing) <= {lease.id for lease in self._taken}:
            self.leases.update((lease.id, lease) for lease in self._taken)
            self._closed = {name: self._batch["closed"][name] + self._closed[name] for name in self._closed}
            self._failed_episodes += self._batch["failed_episodes"]
            self.step, self._batch, self._taken = step - 1, None, []
            self._return(missing)

    def holders(self) -> set[Hashable]:
        """The servers and rollout workers whose loss would cost work."""
        return {lease.worker for lease in (*self.leases.values(), *self._taken)} | self._loads().keys()

    def spent(self) -> list[Lease]:
        """The leases whose tokens their workers may now forget. Each is named once."""
        spent, self._spent = self._spent, []
        return spent

    def _return(self, ids: Iterable[str]) -> None:
        for lease_id in ids:
            self._spent.append(self.leases.pop(lease_id))
            self.ledger.put_back(self._spent[-1].position)

    def _loads(self) -> collections.Counter[Hashable]:
        return collections.Counter(lease.server for lease in self.leases.values() if not lease.finished)

    def _give_up(self) -> None:
        self.hopeless = (
            f"every episode of the last {self._failures_in_a_row} groups failed. The last:\n{self._last_error}"
        )

    def _describe(self, step: int, leases: list[Lease]) -> Batch:
        groups = []
        for lease in leases:
            epoch, row = self.ledger.locate(lease.position)
            groups.append({"id": lease.id, "worker": lease.worker, "epoch": epoch, "row": row})
        return {
            "step": step,
            "groups": groups,
            "ledger": self.ledger.snapshot({lease.position for lease in leases}),
            "closed": {name: list(places) for name, places in self._closed.items()},
            "failed_episodes": self._failed_episodes,
        }
