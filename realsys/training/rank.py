"""One rank of the trainer: it joins the process group and loads the model. Rank 0 leads, and the others follow."""

import contextlib
import os
from collections.abc import Callable, Generator
from typing import Any

import torch

from realsys.addresses import interface_of
from realsys.config import Job
from realsys.config.devices import TRAINER
from realsys.control.panel import Panel
from realsys.control.security import Secret
from realsys.distributed import SINGLE_PROCESS, Follower, Leader, ProcessGroup, another_group, init_process_groups
from realsys.launch.hardware import Memory
from realsys.memory.entry_points import own_memory, plan_in_worker
from realsys.models.cpu.cores import Cores
from realsys.models.host_files import shard_folder
from realsys.models.loading import choose_device, choose_dtype
from realsys.profiling import Tracer, phase
from realsys.protocol import Batch
from realsys.training.checkpoint import load_state
from realsys.training.metrics import StepResult
from realsys.training.policy import Policy
from realsys.training.shared_folder import check_shared, recover
from realsys.training.trainer import Trainer, train_step
from realsys.weights.sync import BackgroundPublisher
from realsys.weights.transports.broadcast import BroadcastSender
from realsys.weights.transports.process_group import host_store, reach_store
from realsys.weights.transports.server_group import NCCL_SETTINGS

# How long a rank may wait for another, such as for rank 0 to write a slow checkpoint.
# The limit is generous because heartbeats and the watchdog end a rank that is stuck.
RANK_SECONDS = 86400.0


class Rank:
    def __init__(self, job: Job, index: int, host: str, panel: Panel) -> None:
        self._job, self._panel, self.device = job, panel, choose_device(index)
        run = job.run
        if job.may_broadcast:  # NCCL reads these once, for its first communicator
            for name, value in NCCL_SETTINGS.items():
                os.environ.setdefault(name, value)
        self._calls: ProcessGroup = SINGLE_PROCESS
        self.process_group: ProcessGroup = SINGLE_PROCESS
        self.checkpoint_group: ProcessGroup = SINGLE_PROCESS  # for the threads that write checkpoints
        if (size := run.workers["model_worker"].count) > 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface_of(host))
            store = _rendezvous(panel, index, size, host)
            self.process_group, self._calls = init_process_groups(store, index, size, host, self.device, RANK_SECONDS)
            self.checkpoint_group = another_group(host, RANK_SECONDS)
        self.leader = Leader(self._calls)
        self._tracer = Tracer(run.profile.steps, run.run_dir, f"rank_{index}", self.device)
        check_shared(run.run_dir, self.process_group)
        self.saved = saved = recover(run.run_dir, self.process_group)
        torch.manual_seed(run.seed)
        run = run.with_plan(plan_in_worker(job, TRAINER, index, lambda: self._smallest_device(index)))
        self._job = job.model_copy(update={"run": run})
        self.cores = Cores(self.device, job.weights_folder)
        dtype = choose_dtype(run.dtype, self.device)
        policy = Policy(job.model_folder, dtype, self.device, run.trainer, saved, self.process_group)
        sources = {name: source.run.sampling for name, source in run.train_sources.items()}
        self.trainer = Trainer(policy, run.trainer, sources)
        if saved:
            load_state(self.trainer, saved)

    def _smallest_device(self, index: int) -> tuple[Memory, bool]:
        """The smallest memory of any rank's device, so that all ranks make the same memory plan."""
        memory, is_gpu = own_memory(index)
        return Memory(*min(self.process_group.all_gather(list(memory)))), is_gpu

    def open_publisher(
        self, secret: Secret, host: str, wake: Callable[[], None], owned: contextlib.ExitStack
    ) -> list[str]:
        """All ranks call this once. Returns the endpoints of their publishers."""
        group, on_gpu = self.process_group, self._job.keeps_device_copy
        folder = shard_folder(self._job, group.rank, group.all_gather(host).count(host) / group.size, owned)
        self._broadcasts: BroadcastSender | None = None
        if self._job.may_broadcast:
            policy = self.trainer.policy
            self._broadcasts = BroadcastSender(self._job, policy.model, policy.shard, group, host, wake)
            owned.callback(self._broadcasts.close)
        publisher = BackgroundPublisher(
            folder, secret, host, on_gpu, self._broadcasts.commands if self._broadcasts else None
        )
        self.publisher = owned.enter_context(contextlib.closing(publisher))
        return group.all_gather(self.publisher.address)

    def follow(self, wake: Callable[[], None]) -> Follower:
        """For the ranks other than 0: start to receive the leader's calls."""
        return Follower(self._calls, self, wake)

    def train(
        self, batch: Batch, lr_scale: float, wait_for_writes: Callable[[], None]
    ) -> Generator[None, None, StepResult]:
        """For rank 0: run `train_step` on all ranks in lockstep. Yields after each pass."""
        self.leader.send(self._start_step, batch, lr_scale)
        self._start_step(batch, lr_scale, wait_for_writes)
        while (result := self.leader.call(self._advance_step)) is None:
            yield
        return result

    def broadcast_if_asked(self) -> bool:
        """For rank 0, between two passes: send a version to the SGLang or vLLM servers that wait for it, if any do."""
        if not self._broadcasts or not (wanted := self._broadcasts.requests.take()):
            return False
        self.leader.call(self._broadcast, *wanted)
        return True

    # All ranks must run the methods below, so rank 0 calls them through `leader`.

    def publish(self, rollback: int, number: int) -> None:
        self.publisher.publish((rollback, number), self.trainer.policy.shard)

    def _broadcast(self, rollback: int, number: int, uniform: bool, servers: list[int]) -> None:
        assert self._broadcasts
        self._broadcasts.send((rollback, number), uniform, servers, self.publisher.reading)

    def score(self, ids: list[int]) -> list[float]:
        return self.trainer.policy.score(ids)

    def _start_step(self, batch: Batch, lr_scale: float, wait_for_writes: Callable[[], None] | None = None) -> None:
        @phase("wait for writes")
        def wait_on_all_ranks() -> None:
            """Only rank 0 knows when all ranks have written a checkpoint, so the others wait for it."""
            (wait_for_writes or self.publisher.wait)()
            self.process_group.all_gather(None)

        work = train_step(self.trainer, self._job, self._panel, self.cores, batch, lr_scale, wait_on_all_ranks)
        self._step = self._tracer.around(batch["step"], work)

    def _advance_step(self) -> StepResult | None:
        """Run the step's next pass. Returns the result once the step has ended."""
        try:
            return next(self._step)
        except StopIteration as end:
            return end.value


def _rendezvous(panel: Panel, index: int, size: int, host: str) -> Any:
    store = None if index else host_store(host, 0, size, RANK_SECONDS)
    offer = store and [host, store.port]
    address = panel.controller_request("rendezvous", {"group": "model_worker", "offer": offer}, RANK_SECONDS)
    return store or reach_store(address[0], address[1], size, RANK_SECONDS)
