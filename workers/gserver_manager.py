"""The manager: it carries out the decisions of `realsys.dispatch`, and tells it what came of them."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from realsys import Poll, RemoteError, Worker, command
from realsys.clients.slots import requests_in_flight
from realsys.config import Job
from realsys.control.client import Message
from realsys.control.directory import worker_order
from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.eval_queue import EvalRow
from realsys.dispatch.gate import Lease, Limits
from realsys.dispatch.ledger import Ledger
from realsys.dispatch.server_pool import ServerPool
from realsys.errors import RealsysError
from realsys.protocol import Batch, LedgerSnapshot, Mailbox, MailboxReply, OutOfStep, Peer, Report, RunFailed, Version
from realsys.rollout.eval_metrics import missed
from realsys.weights.coordinator import UpdateCoordinator

PendingReply = Future[Any]
Question = tuple[Callable[[], Any], PendingReply]


class GServerManager(Worker):
    def configure(self, job: Job) -> None:
        self.run = job.run
        self.server_pool = ServerPool(job.run.rollout.routing)
        self.rollout_workers: collections.OrderedDict[Peer, None] = collections.OrderedDict()
        self.dispatcher: Dispatcher | None = None
        self._rollback = -1
        self._mail = Mailbox(self)
        self._coordinator = UpdateCoordinator(self.server_pool, self._mail, by_file=job.run.network.weights == "auto")
        self._questions: list[Question] = []
        self._routes: list[Question] = []  # apart, since every running group waits here while no server serves
        self._eval_rows: dict[EvalRow, PendingReply] = {}
        self._leavers: set[Peer] = set()
        self._orders = self.peers.controller_request("run.orders", timeout=600)
        self._finished = 0

    def poll(self) -> Poll:
        """After any news: take it in, bring the servers up to date, answer who can be, and start what may start."""
        self._mail.deliver()
        self._coordinator.send_loads()
        self._answer(self._questions)
        if self.server_pool.any_serves or self._verdict():
            self._answer(self._routes)
        if reason := self._verdict():
            self._abandon_eval_rows(RunFailed(reason))
        if self.dispatcher:
            self._drop(self.dispatcher.spent())
            for job in self.dispatcher.eval_rows.start():
                message = Message("evaluate", {"row": job.row})
                self._mail.send(job.worker, message, self._evaluated, self.dispatcher, job, job.worker)
            if not self._orders["paused"]:
                for lease in self.dispatcher.lease():
                    self._send(self.dispatcher, lease)
        return Poll.IDLE

    # From servers and rollout workers. The first two are never answered: see `enlist`.

    @command
    def add_server(self, peer: list[str], url: str, context: int, relay: str | None = None) -> PendingReply:
        server = Peer(*peer)
        self.server_pool.add(server, url, context, relay)
        self._classify(server)
        self._mail.watch(server, self.server_pool.remove)
        return Future()

    @command
    def add_rollout_worker(self, peer: list[str]) -> PendingReply:
        worker = Peer(*peer)
        if worker not in self.rollout_workers:
            self.rollout_workers[worker] = None
            self._classify(worker)
            self._employ()
            worker.call(self.peers, "reset")  # it may hold leases of the manager before
            self._mail.watch(worker, self._lose)
        return Future()

    @command
    def route(self, lease: str | None = None, avoid: str | None = None) -> PendingReply:
        """The server for a lease's next request: the same as before, unless that is gone or is `avoid`."""
        return self._once(lambda: self._address(self.dispatcher and self.dispatcher.route(lease, avoid)), self._routes)

    # From the master.

    @command
    def helper(self) -> PendingReply:
        """A rollout worker to survey the data, each in turn, and the shortest context of the servers."""

        def choose() -> dict[str, Any] | None:
            if not self.rollout_workers or not self.server_pool.members:
                return None
            self.rollout_workers.move_to_end(next(reversed(self.rollout_workers)), last=False)  # the last comes first
            self._employ()
            return {"peer": self._staying()[0], "context": min(m.context for m in self.server_pool.members.values())}

        return self._once(choose)

    @command
    def evaluate(self, row: int) -> PendingReply:
        """The answers to a row of the evaluation data."""
        job = self._opened().eval_rows.add(row)
        self._eval_rows[job] = Future()
        return self._eval_rows[job]

    @command
    def open(self, rollback: int, step: int, ledger: LedgerSnapshot | None, rows: int, skipped: list[int]) -> None:
        """Go on from the trainer's last step. Work in flight is kept if it belongs to that timeline."""
        if self.dispatcher and rollback == self._rollback and self.dispatcher.step in (step, step + 1):
            return
        run, self._rollback, self._coordinator.failure = self.run, rollback, None
        self.server_pool.enter(rollback)
        self._abandon_eval_rows(OutOfStep("the run has gone back to a checkpoint"))
        limits = Limits(
            run.trainer.batch_size, run.rollout.max_staleness, run.rollout.max_concurrent, run.trainer.steps
        )
        seed = run.seed if run.data.shuffle else None
        book = Ledger(rows, epochs=run.trainer.epochs, seed=seed, skipped=skipped, saved=ledger)
        self.dispatcher = Dispatcher(limits, book, self.server_pool, step, os.urandom(4).hex())
        self._employ()
        for worker in self.rollout_workers:
            worker.call(self.peers, "reset")

    @command
    def take_batch(self, step: int) -> PendingReply:
        dispatcher = self._opened()

        def take() -> Batch | None:
            if self.dispatcher is not dispatcher or step not in (dispatcher.step, dispatcher.step + 1):
                raise OutOfStep(f"the manager is no longer at step {step}")
            return None if self._orders["paused"] else dispatcher.take(step)

        return self._once(take)

    @command
    def give_back(self, step: int, missing: list[str]) -> None:
        self._opened().give_back(step, missing)

    @command
    def update(self, version: Version) -> PendingReply:
        """Bring a version to the servers. Answers with the largest gap on its probe."""
        dispatcher = self._opened()
        self._coordinator.aim(version)

        def gap() -> float | None:
            if self.dispatcher is not dispatcher:
                raise OutOfStep("the run has gone back to a checkpoint")
            return self.server_pool.gap_at(version["number"])

        return self._once(gap)

    # From the controller.

    @command
    def obey(self, orders: dict[str, Any]) -> None:
        """Whether the run is paused, and how many workers of each type are to stay."""
        self._orders = max(self._orders, orders, key=lambda each: each["number"])
        self._leavers.clear()
        for peer in (*self.server_pool.members, *self.rollout_workers):
            self._classify(peer)
        self._employ()

    @command
    def drained(self) -> PendingReply:
        def empty() -> bool | None:
            busy = self.dispatcher and not self._orders["paused"] and any(map(self.dispatcher.needs, self._leavers))
            return None if busy else True

        return self._once(empty)

    @command
    def doing(self) -> dict[str, Any]:
        if not (dispatcher := self.dispatcher):
            return {}
        members = self.server_pool.members
        running = sorted((lease for lease in dispatcher.leases.values() if not lease.finished), key=lambda x: x.due)
        finished = len(dispatcher.leases) - len(running)
        return {
            "progress": self._finished,
            "paused": self._orders["paused"],
            "needs": max(0, dispatcher.limits.batch_size - finished),
            "servers": sum(member.holds is not None for member in members.values()),
            "behind": [server.name for server, member in members.items() if member.loading],
            "rollout workers": len(self.rollout_workers),
            "running": [
                {
                    "id": lease.id,
                    "row": dispatcher.ledger.locate(lease.position)[1],
                    "worker": lease.worker.name,
                    "server": lease.server.name,
                }
                for lease in running[:16]
            ],
        }

    def _classify(self, peer: Peer) -> None:
        """Note whether the orders have it leave."""
        group, index = worker_order(peer.name)
        if leaves := index >= self._orders["counts"].get(group, index + 1):
            self._leavers.add(peer)
        if peer in self.server_pool.members:
            self.server_pool.drain(peer, leaves)

    def _staying(self) -> list[Peer]:
        return [worker for worker in self.rollout_workers if worker not in self._leavers] or list(self.rollout_workers)

    def _employ(self) -> None:
        if self.dispatcher:
            self.dispatcher.employ(self._staying())

    def _drop(self, leases: list[Lease]) -> None:
        by_worker = collections.defaultdict(list)
        for lease in leases:
            by_worker[lease.worker].append(lease.id)
        for worker, ids in by_worker.items():
            if worker in self.rollout_workers:
                self._mail.send(worker, Message("drop_many", {"leases": ids}))

    def _send(self, dispatcher: Dispatcher, lease: Lease) -> None:
        epoch, row = dispatcher.ledger.locate(lease.position)
        attempt, server = dispatcher.ledger.attempts[lease.position], self._address(lease.server)
        args = {"lease": lease.id, "epoch": epoch, "row": row, "attempt": attempt, "server": server}
        args["good_row"] = dispatcher.good_row
        self._mail.send(lease.worker, Message("run", args), self._handed_in, dispatcher, lease)

    def _handed_in(self, reply: MailboxReply, dispatcher: Dispatcher, lease: Lease) -> None:
        if isinstance(error := reply.error, RemoteError):
            dispatcher.hand_in(lease.id, Report(outcome="failed", oldest=None, failed_episodes=0, error=str(error)))
        elif error:
            self._lose(lease.worker)
        else:
            self._finished += 1
            dispatcher.hand_in(lease.id, reply.result)

    def _evaluated(self, reply: MailboxReply, dispatcher: Dispatcher, job: EvalRow, worker: Peer) -> None:
        error = reply.error
        if error and not isinstance(error, RemoteError):
            self._lose(worker)
        elif dispatcher.end_eval_row(job, worker) and (answer := self._eval_rows.pop(job, None)):
            if not isinstance(error, RemoteError):
                answer.set_result(reply.result)
            elif error.type_name == RunFailed.__name__:
                answer.set_exception(RunFailed(error.message))
            else:
                answer.set_result(missed(job.row, self.run.eval.samples, str(error)))

    def _abandon_eval_rows(self, error: Exception) -> None:
        while self._eval_rows:
            self._eval_rows.popitem()[1].set_exception(error)

    def _lose(self, worker: Peer) -> None:
        if worker not in self.rollout_workers:  # each of its calls tells of its end
            return
        del self.rollout_workers[worker]
        if self.dispatcher:
            loss = self.dispatcher.lose(worker)
            for row, suspect in loss.rows.items():
                print(f"row {row} of the training data is given up: {suspect.describe()}", file=sys.stderr)
            for job in loss.eval_rows:
                print(f"row {job.row} of the evaluation data is a miss: {job.suspect.describe()}", file=sys.stderr)
                if answer := self._eval_rows.pop(job, None):
                    answer.set_result(missed(job.row, self.run.eval.samples, job.suspect.describe()))
            if loss.excused:
                with contextlib.suppress(RealsysError):  # the run may be ending
                    self.peers.controller_request("run.excuse", {"name": worker.name}, timeout=10)
        self._employ()

    def _address(self, server: Any) -> dict[str, Any] | None:
        """`room` is how many requests each rollout worker may have in flight there."""
        if (member := self.server_pool.members.get(server)) is None:
            return None
        max_running = None if self.run.server.urls else self.run.server.max_running
        room = requests_in_flight(max_running, clients=len(self.rollout_workers) or 1)
        return {"url": member.url, "context": member.context, "room": room}

    def _opened(self) -> Dispatcher:
        if self.dispatcher is None:
            raise OutOfStep("the manager has not been told where the run stands")
        return self.dispatcher

    def _once(self, question: Callable[[], Any], among: list[Question] | None = None) -> PendingReply:
        """Answer a call as soon as `question` returns something."""
        answer: PendingReply = Future()
        (self._questions if among is None else among).append((question, answer))
        return answer

    def _answer(self, questions: list[Question]) -> None:
        for question, reply in questions:
            try:
                if not self._coordinator.failure and (answer := question()) is not None:
                    reply.set_result(answer)
            except OutOfStep as error:
                reply.set_exception(error)
        questions[:] = [(question, reply) for question, reply in questions if not reply.done()]
        if reason := self._verdict():
            while questions:
                questions.pop()[1].set_exception(RunFailed(reason))

    def _verdict(self) -> str | None:
        """Why the run can't go on."""
        return self._coordinator.failure or (self.dispatcher.hopeless if self.dispatcher else None)
