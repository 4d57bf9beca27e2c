"""What each rank of the trainer does. The first leads: the others do what it does, when it says so."""

import os
import queue
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import torch

from realsys.addresses import interface_of
from realsys.config import Job
from realsys.config.devices import TRAINER
from realsys.control.errors import WorkerDied
from realsys.control.panel import Panel
from realsys.distributed import SINGLE_PROCESS, GlooGroup, ProcessGroup, init_process_groups
from realsys.launch.hardware import Memory
from realsys.memory.entry_points import own_memory, plan_in_worker
from realsys.models.loading import choose_device, choose_dtype
from realsys.protocol import Peer
from realsys.rollout.episode import from_plain
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.folder.history import History
from realsys.training.balance import assign_to_ranks
from realsys.training.checkpoint import Tensors, gather_tensors, load_state
from realsys.training.metrics import batch_metrics, rollout_lines
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer
from realsys.weights.transports.process_group import host_store, reach_store

# That one rank waits for another, as behind the leader's slow checkpoint. Heartbeats and the watchdog end a stuck one.
RANK_SECONDS = 86400.0
END = "end"


class Rank:
    def __init__(self, job: Job, index: int, host: str, panel: Panel) -> None:
        self._job, self._panel, self.device = job, panel, choose_device(index)
        run = job.run
        self._orders: ProcessGroup = SINGLE_PROCESS
        self.process_group: ProcessGroup = SINGLE_PROCESS
        if (size := run.workers["model_worker"].count) > 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface_of(host))
            store = _meet(panel, index, size, host)
            self.process_group, self._orders = init_process_groups(store, index, size, host, self.device, RANK_SECONDS)
        # The leader alone verifies and chooses, since a network file system may show each host another newest one.
        latest = self.process_group.all_gather("" if index else str(Checkpoints(run.run_dir).recover() or ""))[0]
        self.saved = saved = Path(latest) if latest else None
        torch.manual_seed(run.seed)
        run = run.following(plan_in_worker(job, TRAINER, index, lambda: self._smallest_device(index)))
        dtype = choose_dtype(run.dtype, self.device)
        policy = Policy(job.model_folder, dtype, self.device, run.trainer, saved, self.process_group)
        self.trainer = Trainer(policy, run.trainer, run.sampling.temperature, run.sampling.max_new_tokens)
        if saved:
            load_state(self.trainer, saved)

    def _smallest_device(self, index: int) -> tuple[Memory, bool]:
        """Among the ranks', so that all come to the same plan."""
        memory, is_gpu = own_memory(index)
        return Memory(*min(self.process_group.all_gather(list(memory)))), is_gpu

    def together(self, method: str, *args: Any) -> Any:
        """For the leader: have every rank call one of the methods below."""
        self._orders.broadcast([method, *args])
        return getattr(self, method)(*args)

    def begin(self, step: int, places: list[dict[str, Any]], lr_scale: float) -> None:
        self._step = self._train(step, places, lr_scale)

    def advance(self) -> dict[str, Any] | None:
        """One pass of the step. After the last there are its `metrics`, or the leases whose samples are `missing`."""
        try:
            return next(self._step)
        except StopIteration as end:
            return end.value

    def weights(self) -> dict[str, torch.Tensor]:
        return self.trainer.policy.weights

    def score(self, ids: list[int]) -> list[float]:
        return self.trainer.policy.score(ids)

    def tensors(self) -> Tensors:
        return gather_tensors(self.trainer)

    def end(self) -> None:
        """The leader's last word."""

    def _train(self, step: int, places: list[dict[str, Any]], lr_scale: float) -> Generator[None, None, dict[str, Any]]:
        """Each rank fetches only its own groups, so no process carries a whole batch."""
        run, process_group = self._job.run, self.process_group
        owners = assign_to_ranks([place["tokens"] for place in places], run.trainer.minibatches, process_group.size)
        mine = {number: place for number, place in enumerate(places) if owners[number] == process_group.rank}
        replies = [Peer(*each["worker"]).call(self._panel, "episodes", lease=each["id"]) for each in mine.values()]
        fetched = [None if isinstance(reply.exception(), WorkerDied) else reply.result() for reply in replies]
        lost = [place["id"] for place, group in zip(mine.values(), fetched, strict=True) if group is None]
        if missing := [lease for each in process_group.all_gather(lost) for lease in each]:
            return {"missing": missing}
        groups = [[from_plain(episode) for episode in group or ()] for group in fetched]
        metrics = batch_metrics(step, groups, process_group)
        assert process_group.rank or metrics["staleness/max"] <= run.rollout.max_staleness, (
            "the staleness bound is broken"
        )
        metrics |= yield from self.trainer.step(groups, lr_scale, list(mine))
        lines = rollout_lines(list(mine.values()), groups, run.rollout.max_saved_bytes, process_group, list(mine))
        if self._job.sleepers:
            torch.cuda.empty_cache()
            process_group.all_gather(None)  # the servers are woken next
        if not process_group.rank:
            History(run.run_dir).save_rollouts(step, lines)
        return {"metrics": metrics}


class Follower:
    """A rank other than the first. A thread hears the orders, and the worker's own carries them out."""

    def __init__(self, rank: Rank, wake: Callable[[], None]) -> None:
        self._rank, self._wake, self._heard, self._over = rank, wake, queue.SimpleQueue[list[Any]](), False
        threading.Thread(target=self._listen, name="realsys-orders", daemon=True).start()

    def obey(self) -> bool:
        """One order, if there is one."""
        if heard := not self._heard.empty():
            self._obey_next()
        return heard

    def obey_until(self, method: str) -> None:
        while not self._over and self._obey_next() != method:
            pass

    def _obey_next(self) -> str:
        method, *args = self._heard.get()
        self._over = method == END
        getattr(self._rank, method)(*args)
        return method

    def _listen(self) -> None:
        orders, order = self._rank._orders, [""]
        assert isinstance(orders, GlooGroup)
        while order[0] != END:
            try:
                order = orders.receive_broadcast()
            except RuntimeError:  # the leader is lost, which the controller answers for all ranks
                order = [END]
            self._heard.put(order)
            self._wake()


def _meet(panel: Panel, index: int, size: int, host: str) -> Any:
    store = None if index else host_store(host, 0, size, RANK_SECONDS)
    offer = store and [host, store.port]
    address = panel.controller_request("meet", {"group": "model_worker", "offer": offer}, RANK_SECONDS)
    return store or reach_store(address[0], address[1], size, RANK_SECONDS)
