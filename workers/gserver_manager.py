"""The manager: it leases prompts to rollout workers, forms batches, and updates the servers' weights.

The decisions are in `realsys.dispatch`. This file sends the calls, and feeds their results back.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from realsys import Poll, RemoteError, Worker, command
from realsys.clients.slots import requests_in_flight
from realsys.config import Job
from realsys.control.client import EncodedCall
from realsys.control.directory import worker_order
from realsys.control.errors import is_error
from realsys.data.training_order import open_ledger
from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.eval_queue import EvalRow
from realsys.dispatch.gate import Lease, Limits
from realsys.dispatch.server_pool import ServerPool
from realsys.errors import RealsysError
from realsys.peer_calls import Mailbox, MailboxReply, Peer
from realsys.protocol import (
    Batch,
    DataSurvey,
    EvalAnswer,
    LedgerSnapshot,
    ManagerActivity,
    Orders,
    OutOfStep,
    Report,
    RunFailed,
    ServerRoute,
    SurveyTarget,
    Version,
)
from realsys.rollout.eval_metrics import failed_answers
from realsys.weights.coordinator import UpdateCoordinator

PendingReply = Future[Any]
PendingCall = tuple[Callable[[], Any], PendingReply]  # answered once the function returns something other than None


class GServerManager(Worker):
    def configure(self, job: Job) -> None:
        self.job, self.run = job, job.run
        self.server_pool = ServerPool(job.run.rollout.routing, waves=not job.may_broadcast)
        self.rollout_workers: collections.OrderedDict[Peer, None] = collections.OrderedDict()
        self.dispatcher: Dispatcher | None = None
        self._rollback = -1
        self._mail = Mailbox(self)
        self._coordinator = UpdateCoordinator(self.server_pool, self._mail, by_file=job.run.network.local_transports)
        self._pending: list[PendingCall] = []
        # Kept apart and not polled while no server is in rotation, since every running group then waits here.
        self._routes: list[PendingCall] = []
        self._eval_rows: dict[EvalRow, PendingReply] = {}
        self._leaving: set[Peer] = set()  # workers that a scale-down is about to remove
        self._orders: Orders = self.peers.controller_request("run.orders", timeout=600)
        self._finished = 0

    def poll(self) -> Poll:
        """Runs after every command and every reply."""
        self._mail.deliver()  # finished groups, finished loads and dead workers
        self._coordinator.send_loads()
        self._answer_pending_calls()
        if dispatcher := self.dispatcher:
            self._free_episodes(dispatcher.leases_to_free())
            for job in dispatcher.eval_rows.start():
                self._start_eval_row(dispatcher, job)
            if not self._orders["paused"]:
                for lease in dispatcher.lease():
                    self._start_lease(dispatcher, lease)
        return Poll.IDLE

    # From servers and rollout workers. The first two are never answered: see `register_with_manager`.

    @command
    def add_server(self, peer: list[str], url: str, context: int, relay: str | None = None) -> PendingReply:
        server = Peer(*peer)
        self.server_pool.add(server, url, context, relay)
        self._mark_if_leaving(server)
        self._mail.watch(server, self.server_pool.remove)
        return Future()

    @command
    def add_rollout_worker(self, peer: list[str]) -> PendingReply:
        worker = Peer(*peer)
        if worker not in self.rollout_workers:
            self.rollout_workers[worker] = None
            self._mark_if_leaving(worker)
            self._update_workers()
            worker.call(self.peers, "reset")  # it may hold leases from the previous manager
            self._mail.watch(worker, self._on_worker_death)
        return Future()

    @command
    def route(
        self, lease: str | None = None, avoid: str | None = None, prefixes: Sequence[int] = ()
    ) -> "Future[ServerRoute]":
        """The server for a lease's next request: the same as before, unless that is gone or is `avoid`.

        With `prefixes`, the hashes of a prompt, it may be another that has cached them.
        """
        return self._answer_when(
            lambda: self._route_to(self.dispatcher and self.dispatcher.route(lease, avoid, prefixes)), self._routes
        )

    # From the master.

    @command
    def survey_target(self) -> "Future[SurveyTarget]":
        """A rollout worker to survey the data. Each call gives the next one, in case the last has died."""

        def choose() -> SurveyTarget | None:
            contexts = [member.context for member in self.server_pool.members.values()]
            if not self.rollout_workers or (self.run.servers and not contexts):
                return None
            self.rollout_workers.move_to_end(next(reversed(self.rollout_workers)), last=False)  # rotate by one
            self._update_workers()
            return {"peer": self._staying()[0], "context": min(contexts, default=self.job.context)}

        return self._answer_when(choose)

    @command
    def evaluate(self, source: str, row: int) -> "Future[list[EvalAnswer]]":
        """The answers to a row of an evaluation set."""
        job = self._open_dispatcher().eval_rows.add(source, row)
        self._eval_rows[job] = Future()
        return self._eval_rows[job]

    @command
    def open(self, rollback: int, step: int, ledger: LedgerSnapshot | None, data: dict[str, DataSurvey]) -> None:
        """Dispatch from the trainer's last step on. Work in flight is kept unless the trainer has rolled back."""
        if self.dispatcher and rollback == self._rollback and self.dispatcher.step in (step, step + 1):
            return
        run = self.run
        self._rollback = rollback
        self._coordinator.failure = None
        self.server_pool.set_rollback(rollback)
        self._abandon_eval_rows(OutOfStep("the run has gone back to a checkpoint"))
        limits = Limits(
            run.trainer.batch_size, run.rollout.max_staleness, run.rollout.max_concurrent, run.trainer.steps
        )
        prompts = open_ledger(self.job, data, ledger)
        self.dispatcher = Dispatcher(
            limits, prompts, self.server_pool, step, os.urandom(4).hex(), not run.trainer.is_supervised
        )
        self._update_workers()
        for worker in self.rollout_workers:
            worker.call(self.peers, "reset")

    @command
    def take_batch(self, step: int) -> "Future[Batch]":
        dispatcher = self._open_dispatcher()

        def take() -> Batch | None:
            if self.dispatcher is not dispatcher or step not in (dispatcher.step, dispatcher.step + 1):
                raise OutOfStep(f"the manager is no longer at step {step}")
            return None if self._orders["paused"] else dispatcher.take(step)

        return self._answer_when(take)

    @command
    def give_back(self, step: int, missing: list[str]) -> None:
        self._open_dispatcher().give_back(step, missing)

    @command
    def update(self, version: Version) -> "Future[float]":
        """Have the servers load a version. Answers with the largest log-probability gap on its probe."""
        dispatcher = self._open_dispatcher()
        self._coordinator.set_target(version)

        def gap() -> float | None:
            if self.dispatcher is not dispatcher:
                raise OutOfStep("the run has gone back to a checkpoint")
            return self.server_pool.gap_at(version["number"])

        return self._answer_when(gap)

    # From the controller.

    @command
    def set_orders(self, orders: Orders) -> None:
        self._orders = max(self._orders, orders, key=lambda each: each["number"])
        self._leaving.clear()
        for peer in (*self.server_pool.members, *self.rollout_workers):
            self._mark_if_leaving(peer)
        self._update_workers()

    @command
    def drained(self) -> "Future[bool]":
        """Answers once the workers that are to be removed hold no work."""

        def empty() -> bool | None:
            busy = self.dispatcher and not self._orders["paused"] and any(map(self.dispatcher.needs, self._leaving))
            return None if busy else True

        return self._answer_when(empty)

    @command
    def doing(self) -> ManagerActivity:
        if not (dispatcher := self.dispatcher):
            return {}
        members = self.server_pool.members
        running = sorted((lease for lease in dispatcher.leases.values() if not lease.finished), key=lambda x: x.due)
        finished = len(dispatcher.leases) - len(running)
        return {
            "progress": self._finished,
            "paused": self._orders["paused"],
            "needs": max(0, dispatcher.limits.batch_size - finished),
            "servers": sum(member.holds is not None for member in members.values()) if self.run.servers else None,
            "loading_servers": [server.name for server, member in members.items() if member.loading],
            "rollout workers": len(self.rollout_workers),
            "running": [
                {
                    "id": lease.id,
                    "row": dispatcher.ledger.places[lease.position].row,
                    "worker": lease.worker.name,
                    "server": lease.server and lease.server.name,
                }
                for lease in running[:16]
            ],
        }

    def _mark_if_leaving(self, peer: Peer) -> None:
        """Record whether a scale-down is about to remove this worker."""
        group, index = worker_order(peer.name)
        count = self._orders["counts"].get(group)
        if leaves := count is not None and index >= count:
            self._leaving.add(peer)
        if peer in self.server_pool.members:
            self.server_pool.drain(peer, leaves)

    def _staying(self) -> list[Peer]:
        """The rollout workers that get new work. Those that are to be removed get it only if there is no other."""
        return [worker for worker in self.rollout_workers if worker not in self._leaving] or list(self.rollout_workers)

    def _update_workers(self) -> None:
        if self.dispatcher:
            self.dispatcher.set_workers(self._staying())

    def _free_episodes(self, leases: list[Lease]) -> None:
        by_worker = collections.defaultdict(list)
        for lease in leases:
            by_worker[lease.worker].append(lease.id)
        for worker, ids in by_worker.items():
            if worker in self.rollout_workers:
                self._mail.send(worker, EncodedCall("drop_many", {"leases": ids}))

    def _start_eval_row(self, dispatcher: Dispatcher, job: EvalRow) -> None:
        message = EncodedCall("evaluate", {"source": job.source, "row": job.row})
        self._mail.send(job.worker, message, self._on_eval_answer, dispatcher, job, job.worker)

    def _start_lease(self, dispatcher: Dispatcher, lease: Lease) -> None:
        epoch, row, source = dispatcher.ledger.places[lease.position]
        attempt, server = dispatcher.ledger.attempts[lease.position], self._route_to(lease.server)
        args = {"lease": lease.id, "source": source, "epoch": epoch, "row": row, "attempt": attempt, "server": server}
        args["good_row"] = dispatcher.good_rows.get(source)
        self._mail.send(lease.worker, EncodedCall("run", args), self._on_report, dispatcher, lease)

    def _on_report(self, reply: MailboxReply, dispatcher: Dispatcher, lease: Lease) -> None:
        if isinstance(error := reply.error, RemoteError):
            dispatcher.hand_in(lease.id, Report(outcome="failed", oldest=None, failed_episodes=0, error=str(error)))
        elif error:
            self._on_worker_death(lease.worker)
        else:
            self._finished += 1
            dispatcher.hand_in(lease.id, reply.result)

    def _on_eval_answer(self, reply: MailboxReply, dispatcher: Dispatcher, job: EvalRow, worker: Peer) -> None:
        error = reply.error
        if error and not isinstance(error, RemoteError):
            self._on_worker_death(worker)
        elif dispatcher.end_eval_row(job, worker) and (answer := self._eval_rows.pop(job, None)):
            if not isinstance(error, RemoteError):
                answer.set_result(reply.result)
            elif is_error(error, RunFailed):
                answer.set_exception(RunFailed(error.message))
            else:
                answer.set_result(failed_answers(job.row, self.run.eval.samples, str(error)))

    def _abandon_eval_rows(self, error: Exception) -> None:
        while self._eval_rows:
            self._eval_rows.popitem()[1].set_exception(error)

    def _on_worker_death(self, worker: Peer) -> None:
        if worker not in self.rollout_workers:  # every open call to the worker reports its death
            return
        del self.rollout_workers[worker]
        if self.dispatcher:
            loss = self.dispatcher.lose(worker)
            for place, suspect in loss.rows.items():
                data = self.run.train_sources[place.source].key
                print(f"row {place.row} of data.{data} is given up: {suspect.describe()}", file=sys.stderr)
            for job in loss.eval_rows:
                print(f"row {job.row} of data.{job.source} is a miss: {job.suspect.describe()}", file=sys.stderr)
                if answer := self._eval_rows.pop(job, None):
                    answer.set_result(failed_answers(job.row, self.run.eval.samples, job.suspect.describe()))
            if loss.blamed_on_rows:
                with contextlib.suppress(RealsysError):  # the run may be ending
                    self.peers.controller_request("run.reset_restarts", {"name": worker.name}, timeout=10)
        self._update_workers()

    def _route_to(self, server: Any) -> ServerRoute | None:
        if (member := self.server_pool.members.get(server)) is None:
            return None
        max_running = None if self.run.server.urls else self.run.server.max_running
        room = requests_in_flight(max_running, clients=len(self.rollout_workers) or 1)
        return {"url": member.url, "context": member.context, "room": room}

    def _open_dispatcher(self) -> Dispatcher:
        if self.dispatcher is None:
            raise OutOfStep("the manager has restarted, and the master has not yet told it the current step")
        return self.dispatcher

    def _answer_when(self, result_of: Callable[[], Any], queue: list[PendingCall] | None = None) -> PendingReply:
        """Answer a call as soon as `result_of` returns something other than None."""
        answer: PendingReply = Future()
        (self._pending if queue is None else queue).append((result_of, answer))
        return answer

    def _answer_pending_calls(self) -> None:
        self._answer(self._pending)
        if self.server_pool.any_serves or self._fatal_error():
            self._answer(self._routes)
        if reason := self._fatal_error():
            self._abandon_eval_rows(RunFailed(reason))

    def _answer(self, calls: list[PendingCall]) -> None:
        for result_of, reply in calls:
            try:
                if not self._coordinator.failure and (answer := result_of()) is not None:
                    reply.set_result(answer)
            except OutOfStep as error:
                reply.set_exception(error)
        calls[:] = [(result_of, reply) for result_of, reply in calls if not reply.done()]
        if reason := self._fatal_error():
            while calls:
                calls.pop()[1].set_exception(RunFailed(reason))

    def _fatal_error(self) -> str | None:
        """Why the run can't go on, or None."""
        return self._coordinator.failure or (self.dispatcher.fatal_error if self.dispatcher else None)
