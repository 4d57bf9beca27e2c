"""Leases prompts to rollout workers, and forms each step's batch from the finished ones. No I/O, and no clock."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from realsys.dispatch.eval_queue import EvalQueue, EvalRow
from realsys.dispatch.failures import Streaks, Suspect
from realsys.dispatch.gate import Gate, Lease, Limits, add_count, due_soonest
from realsys.dispatch.ledger import Ledger
from realsys.dispatch.lookahead import Lookahead
from realsys.dispatch.rollout_pool import RolloutWorkerPool
from realsys.dispatch.row_order import PromptRef
from realsys.dispatch.server_pool import ServerPool
from realsys.protocol import Batch, BatchGroup, GroupFailure, Report, journal_entry

# Between two steps, this many deaths of rollout workers are blamed on their rows, and don't count against
# max_restarts. The second limit applies until some row has succeeded.
MAX_ROW_DEATHS, MAX_FIRST_ROW_DEATHS = 48, 8
MAX_KEPT_FAILURES, _ERROR_CHARACTERS = 32, 4000  # for each batch, and for each failure
_REJECTION_HINT = ". Look at rollout.should_accept, rollout.reject_equal (dapo) and the workflow"


@dataclass
class WorkerLoss:
    """The consequences of a rollout worker's death."""

    rows: dict[PromptRef, Suspect] = field(default_factory=dict)  # the training rows that are given up
    eval_rows: list[EvalRow] = field(default_factory=list)  # the evaluation rows that are given up
    blamed_on_rows: bool = False  # a row may be the cause, so this death should not use up the worker's restarts


class Dispatcher:
    """Dispatches the steps after `step`. A rollback replaces the dispatcher.

    Lease ids start with `prefix`, so that late reports on an earlier dispatcher's leases are ignored. Without
    `samples`, as in supervised training, a lease needs no server, and the next batch is prepared during a step.
    """

    def __init__(
        self, limits: Limits, ledger: Ledger, server_pool: ServerPool, step: int, prefix: str, samples: bool = True
    ) -> None:
        self._samples = samples
        self.limits, self.ledger, self.server_pool = limits, ledger, server_pool
        self.step = step  # the last step that has taken its batch
        self.leases: dict[str, Lease] = {}  # running or finished
        self.fatal_error: str | None = None  # why the run should stop
        self.good_rows: dict[str, int] = {}  # each source's latest row whose group had no failed episode
        self.lookahead = Lookahead(limits)
        self._batch: Batch | None = None
        self._taken: list[Lease] = []
        self._spent: list[Lease] = []
        self._times: dict[str, Sequence[float]] = {}  # of the finished leases
        self._ids = (f"{prefix}-{number}" for number in itertools.count())
        self._rollout_pool, self._streaks = RolloutWorkerPool(), Streaks(limits.window)
        # Also by source, since the others' successes would hide a source whose rows all fail.
        self._source_streaks = defaultdict[str, Streaks](lambda: Streaks(limits.window))
        self.eval_rows = EvalQueue(self._rollout_pool)
        self._deaths = 0  # of rollout workers, since the last step or evaluated row
        self._has_worked = step > 0  # whether any row has succeeded
        # `_count` keeps these equal to what a pass over `leases` would find.
        self._gate = Gate(limits)
        self._loads = Counter[Hashable]()  # running leases, by server
        # By worker: the leases whose tokens it must keep, the current batch's included.
        self._kept = Counter[Hashable]()
        server_pool.set_loads(self._loads)
        self._closed: dict[str, list[list[Any]]] = {"rejected": [], "failed": []}
        self._failed_episodes = 0
        self._failures: list[GroupFailure] = []

    def set_workers(self, workers: Sequence[Hashable]) -> None:
        """New leases go to these rollout workers."""
        self._rollout_pool.set_workers(workers)

    def lease(self) -> list[Lease]:
        """Start as many groups as the gate admits, each on the least busy worker. An evaluation's rows go first."""
        version = self.server_pool.version if self._samples else self.step
        if version is None or self.fatal_error or self.eval_rows.waiting:
            return []
        started = []
        for _ in range(self._gate.capacity(version, self.step * self.limits.batch_size, self.lookahead.batches)):
            if (position := self.ledger.next_waiting()) is None:
                break
            max_jobs = self.ledger.suspects[position].max_jobs if position in self.ledger.suspects else 0
            if (worker := self._rollout_pool.choose(max_jobs)) is None:
                break
            server = self.server_pool.choose(version) if self._samples else None
            if self._samples and server is None:
                break
            if self.ledger.draw() is None:
                break
            lease = Lease(next(self._ids), position, version, self.limits.due(version), worker, server)
            self._rollout_pool.start(worker, lease.id, max_jobs)
            add_count(self._kept, worker, 1)
            self._add(lease)
            started.append(lease)
        self.fatal_error = self.ledger.order.error
        return started

    def end_eval_row(self, job: EvalRow, worker: Hashable) -> bool:
        """Returns whether the row's answer is still wanted."""
        if wanted := self.eval_rows.end(job, worker):
            self._deaths, self._has_worked = 0, True
        return wanted

    def route(self, lease_id: str | None, avoid: str | None = None, prefixes: Sequence[int] = ()) -> Hashable:
        """The server for a lease's next request, or for a request with no lease. None if no server can take it."""
        if (lease := self.leases.get(lease_id or "")) is None:
            return self.server_pool.route_without_lease(avoid, prefixes)
        self._count(lease, -1)
        if (server := self.server_pool.route(lease.version, self._loads, lease.server, avoid, prefixes)) is not None:
            lease.server = server
        self._count(lease, 1)
        return server

    def hand_in(self, lease_id: str, report: Report) -> None:
        """Record a lease's result. A report on a lease that is unknown or already finished is ignored."""
        if (lease := self.leases.get(lease_id)) is None or lease.finished:
            return
        self._failed_episodes += report["failed_episodes"]
        self._rollout_pool.end(lease.worker, lease.id)
        self.ledger.suspects.pop(lease.position, None)  # the worker survived this row
        outcome, error, place = report["outcome"], report["error"], self.ledger.places[lease.position]
        if report["failed_episodes"]:
            self._keep_failure(place, report["failed_episodes"], error or "")
        if "rewards" in report:
            self.ledger.rewards[lease.position] = report["rewards"]
        if (
            outcome == "finished"
            and self._samples
            and report["oldest"] is not None
            and report["oldest"] < lease.version
        ):
            outcome, error = "failed", f"a server at version {report['oldest']} served a lease of {lease.version}"
        if outcome == "finished":
            self._count(lease, -1)
            lease.finished = self._has_worked = True
            self._streaks.failures = self._streaks.rejections = self._source_streaks[place.source].failures = 0
            if not report["failed_episodes"]:
                self.good_rows[place.source] = place.row
            lease.tokens = report.get("tokens", 0)
            self._times[lease.id] = report.get("times", ())
            self._count(lease, 1)
            return
        self._spend(self._remove(lease_id))
        if outcome == "outage":
            self.ledger.put_back(lease.position)
            self.fatal_error = self.fatal_error or error
        elif outcome == "rejected":
            self.ledger.close(lease.position, "rejected")
            self._closed["rejected"].append(journal_entry(*place))
            self._streaks.rejections += 1
            if verdict := self._streaks.verdict():
                self.fatal_error = self.fatal_error or verdict + _REJECTION_HINT
        else:
            if self.ledger.fail(lease.position):
                self._closed["failed"].append(journal_entry(*place))
            self._fail(place, error)

    def lose(self, worker: Hashable) -> WorkerLoss:
        """A rollout worker has died, and its tokens are lost. A row that it was running may be the cause."""
        num_jobs, loss = self._rollout_pool.lose(worker), WorkerLoss()
        for lease in [lease for lease in self.leases.values() if lease.worker == worker]:
            self._spend(self._remove(lease.id))
            if not lease.finished:
                suspect = self.ledger.suspects.setdefault(lease.position, Suspect())
                suspect.died(num_jobs)
                if suspect.given_up:
                    place = self.ledger.places[lease.position]
                    self._closed["failed"].append(journal_entry(*place))
                    self.ledger.close(lease.position, "failed")
                    self._fail(place, suspect.describe())
                    loss.rows[place] = suspect
                    continue
            self.ledger.put_back(lease.position)
        loss.eval_rows = self.eval_rows.lose(worker, num_jobs)
        self._deaths += 1
        limit = MAX_ROW_DEATHS if self._has_worked else MAX_FIRST_ROW_DEATHS
        loss.blamed_on_rows = num_jobs > 0 and self._deaths <= limit
        return loss

    def take(self, step: int) -> Batch | None:
        """The batch of `step`, or None while it must wait. Asking for it confirms that the previous step is done."""
        if self._batch and step == self.step:
            return self._batch
        if step != self.step + 1:
            raise ValueError(f"step {step} can't follow step {self.step}")
        for lease in self._taken:
            self.ledger.close(lease.position, "trained")
            self._spend(lease)
        self._batch, self._taken = None, []
        if self.limits.steps is not None and step > self.limits.steps:
            return self._make_batch(step, [])
        size, chosen = self.limits.batch_size, None
        if self._gate.may_take(step, size):
            chosen = due_soonest(size, self.leases.values())
        elif self.ledger.next_waiting() is None and not self._gate.running:
            chosen = list(self.leases.values())  # the end of the last epoch
            verdict = self._streaks.verdict_at_end_of_data(any_trained=bool(chosen or self.step))
            if verdict := verdict or self._source_verdict(lambda each: each.verdict_at_end_of_data(any_trained=True)):
                self.fatal_error = self.fatal_error or verdict
            elif not chosen and not self.step:
                self.fatal_error = f"every group was rejected, so nothing is trained{_REJECTION_HINT}"
        else:
            self.lookahead.trainer_waits()
        batch = None if chosen is None else self._make_batch(step, chosen)
        self.fatal_error = self.fatal_error or self.ledger.order.error
        if self.fatal_error or not chosen:
            return None if self.fatal_error else batch
        self.step, self._batch, self._taken = step, batch, [self._remove(lease.id) for lease in chosen]
        self._closed, self._failed_episodes = {"rejected": [], "failed": []}, 0
        self._failures = []
        self._deaths = 0
        self.lookahead.batch_taken(self._gate.finished)
        return self._batch

    def give_back(self, step: int, missing: Sequence[str]) -> None:
        """Undo `take`, since the trainer could not fetch the samples of the leases `missing`. Those are run again."""
        if self._batch and step == self.step and set(missing) <= {lease.id for lease in self._taken}:
            for lease in self._taken:
                self._add(lease)
            self._closed = {name: self._batch["closed"][name] + self._closed[name] for name in self._closed}
            self._failed_episodes += self._batch["failed_episodes"]
            self._failures = [*self._batch.get("failures", ()), *self._failures][:MAX_KEPT_FAILURES]
            self.step, self._batch, self._taken = step - 1, None, []
            self._put_back(missing)

    def needs(self, key: Hashable) -> bool:
        """Whether the loss of this server or rollout worker would cost work."""
        return key in self._kept or key in self._loads

    def leases_to_free(self) -> list[Lease]:
        """The leases whose tokens their workers may now drop. Each is returned only once."""
        spent, self._spent = self._spent, []
        return spent

    def _put_back(self, ids: Iterable[str]) -> None:
        for lease_id in ids:
            lease = self._remove(lease_id)
            self._spend(lease)
            self.ledger.put_back(lease.position)

    def _add(self, lease: Lease) -> None:
        self.leases[lease.id] = lease
        self._count(lease, 1)

    def _remove(self, lease_id: str) -> Lease:
        lease = self.leases.pop(lease_id)
        self._count(lease, -1)
        return lease

    def _spend(self, lease: Lease) -> None:
        self._spent.append(lease)
        self._times.pop(lease.id, None)
        add_count(self._kept, lease.worker, -1)

    def _count(self, lease: Lease, change: int) -> None:
        self._gate.count(lease, change)
        if not lease.finished:
            add_count(self._loads, lease.server, change)
            self.server_pool.rerank(lease.server)

    def _keep_failure(self, place: PromptRef, episodes: int, error: str) -> None:
        """An error's first line names it, and the end of its traceback says where it was raised."""
        if len(error) > _ERROR_CHARACTERS:
            error = f"{error[: _ERROR_CHARACTERS // 2]}\n[...]\n{error[-_ERROR_CHARACTERS // 2 :]}"
        if len(self._failures) < MAX_KEPT_FAILURES:
            self._failures.append(
                GroupFailure(source=place.source, epoch=place.epoch, row=place.row, episodes=episodes, error=error)
            )

    def _fail(self, place: PromptRef, error: str | None) -> None:
        self._streaks.fail(error)
        self._source_streaks[place.source].fail(error)
        self.fatal_error = self.fatal_error or self._streaks.verdict() or self._source_verdict(Streaks.verdict)

    def _source_verdict(self, verdict: Callable[[Streaks], str | None]) -> str | None:
        verdicts = ((name, verdict(streaks)) for name, streaks in self._source_streaks.items())
        return next((f"in the source {name}, {text}" for name, text in verdicts if text), None)

    def _make_batch(self, step: int, leases: list[Lease]) -> Batch:
        groups: list[BatchGroup] = []
        for lease in leases:
            epoch, row, source = self.ledger.places[lease.position]
            times = self._times.get(lease.id)
            groups.append(
                {
                    "id": lease.id,
                    "worker": lease.worker,
                    "source": source,
                    "epoch": epoch,
                    "row": row,
                    "tokens": lease.tokens,
                    "times": times,
                }
            )
        batch: Batch = {
            "step": step,
            "groups": groups,
            "ledger": self.ledger.snapshot([lease.position for lease in leases]),
            "closed": {name: list(places) for name, places in self._closed.items()},
            "failed_episodes": self._failed_episodes,
        }
        if self._failures:
            batch["failures"] = list(self._failures)
        return batch
