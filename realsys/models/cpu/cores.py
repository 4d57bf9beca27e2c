"""Shares a machine's CPU cores among whichever of its trainer and servers are busy."""

import contextlib
import itertools
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from realsys.launch.resources import SHARED_CORES, split_cores, usable_cores
from realsys.protocol import ThreadCounts

TRAINER = 0  # the trainer's slot in the shared file; a server's slot is its index plus 1
_SLOTS = 4097
_STEP_SECONDS = 10.0

T = TypeVar("T")


class Cores:
    """Each worker sets a busy flag in a memory-mapped file, and takes its number of threads from all the flags.

    Oversubscribed cores are very slow, so a worker checks the flags again after every layer or decode step.

    Without `folder`, on a GPU, or where the user has set a number of threads, the process keeps its own thread count.
    """

    def __init__(self, device: torch.device, folder: str | None = None, slot: int = TRAINER) -> None:
        self._slot, self._total, self._on_cpu = slot, torch.get_num_threads(), device.type == "cpu"
        self._background: list[None] = []  # an entry for each thread on a spare core: append and pop need no lock
        self._busy: mmap.mmap | None = None
        self._spare = math.inf  # how many cores the last `claim` left free for background threads
        self._claimed = threading.Condition()
        self._recorded: ThreadCounts | None = None
        self._replayed: Iterator[int] | None = None
        if self._on_cpu and folder and os.environ.get(SHARED_CORES) and os.path.isdir(folder):
            with open(Path(folder, "cores"), "a+b") as file:
                # Write real zeros: on a full disk, the first write to a mapped hole would be a SIGBUS.
                file.write(bytes(max(0, _SLOTS - file.tell())))
                file.flush()
                self._total, self._busy = usable_cores(), mmap.mmap(file.fileno(), _SLOTS)
            self.release()  # a killed worker may have left this slot's flag set

    def claim(self) -> None:
        """Mark this worker busy, and set the calling thread's torch threads to its current share of the cores."""
        threads = self._total
        if self._busy:
            self._busy[self._slot] = 1
            trainer, server = split_cores(threads, bool(self._busy[TRAINER]), self._busy[1:].count(1))
            threads = trainer if self._slot == TRAINER else server
        spare = len(self._background)
        threads = next(self._replayed, torch.get_num_threads()) if self._replayed else max(1, threads - spare)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._record(threads)
        self._set_spare(spare if threads > 1 else math.inf)

    @contextlib.contextmanager
    def recording(self, replayed: ThreadCounts | None = None) -> Iterator[ThreadCounts]:
        """Record the number of threads at each `claim` within the block. With `replayed`, take it from there.

        Sums are split among the threads, so their number changes the rounding. It depends on when the servers happen to
        be busy, so a step can be repeated bit for bit only from this record.
        """
        torch.set_num_threads(torch.get_num_threads())  # until such a call, MKL may use fewer threads than it is given
        self._recorded = []
        if replayed:
            self._replayed = itertools.chain.from_iterable(itertools.starmap(itertools.repeat, replayed))
        try:
            self.claim()
            yield self._recorded
        finally:
            self._recorded = self._replayed = None

    def release(self) -> None:
        self._set_spare(math.inf)
        if self._busy:
            self._busy[self._slot] = 0

    def run_on_spare_core(self, function: Callable[..., T], *args: Any) -> T:
        """For a background thread: run `function` on one core, which the main thread leaves to it."""
        torch.get_num_threads()  # torch initialises a thread's count on first use, overwriting an earlier setting
        torch.set_num_threads(1)
        self._background.append(None)
        try:
            with self._claimed:  # the running step still uses that core, and sharing it is ten times slower
                self._claimed.wait_for(lambda: self._spare >= len(self._background), _STEP_SECONDS)
            return function(*args)
        finally:
            self._background.pop()

    def claim_between_layers(self, model: torch.nn.Module, replays: bool = False) -> None:
        """Call `claim` after each of the model's layers, forward and backward, since a whole pass takes seconds.

        A trainer that `replays` recorded thread counts must claim at the same places, even if it shares no cores.
        """

        def after_layer(module: Any, args: Any, out: Any) -> None:
            self.claim()
            if isinstance(out, Tensor) and out.requires_grad:
                out.register_hook(lambda _: self.claim())

        for layer in model.modules() if self._busy or (replays and self._on_cpu) else ():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.register_forward_hook(after_layer)

    def _record(self, threads: int) -> None:
        if self._recorded and self._recorded[-1][0] == threads:
            self._recorded[-1][1] += 1
        elif self._recorded is not None:
            self._recorded.append([threads, 1])

    def _set_spare(self, cores: float) -> None:
        with self._claimed:
            self._spare = cores
            self._claimed.notify_all()
