"""The cores of one machine go to those of its trainer and servers that have work."""

import math
import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from realsys.launch.resources import SHARED_CORES, split_cores, usable_cores

TRAINER = 0  # its seat; a server's is one more than its index
_SEATS = 4097
_STEP_SECONDS = 10.0

T = TypeVar("T")


class Cores:
    """Each worker marks itself busy in a shared page. Contended cores cost far more than their share, so none is
    used twice for longer than a layer or a decode step.

    Without `folder`, on a GPU, or where the user has set a number of threads, the process keeps to what it has.
    """

    def __init__(self, device: torch.device, folder: str | None = None, seat: int = TRAINER) -> None:
        self._seat, self._total = seat, torch.get_num_threads()
        self._aside: list[None] = []  # an entry for each thread in `aside`: unlike `+=`, append and pop need no lock
        self._marks: mmap.mmap | None = None
        self._left, self._claimed = math.inf, threading.Condition()  # the cores that the last claim has left aside
        if device.type == "cpu" and folder and os.environ.get(SHARED_CORES) and os.path.isdir(folder):
            with open(Path(folder, "cores"), "a+b") as file:
                # Real zeros: on a full disk, the first write to a mapped hole would be a SIGBUS.
                file.write(bytes(max(0, _SEATS - file.tell())))
                file.flush()
                self._total, self._marks = usable_cores(), mmap.mmap(file.fileno(), _SEATS)
            self.rest()  # whatever a killed worker has left

    def claim(self) -> None:
        """Give the calling thread its share, as things stand now."""
        threads = self._total
        if self._marks:
            self._marks[self._seat] = 1
            trainer, server = split_cores(threads, bool(self._marks[TRAINER]), self._marks[1:].count(1))
            threads = trainer if self._seat == TRAINER else server
        aside = len(self._aside)
        if (threads := max(1, threads - aside)) != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._leave(aside if threads > 1 else math.inf)

    def rest(self) -> None:
        self._leave(math.inf)
        if self._marks:
            self._marks[self._seat] = 0

    def aside(self, function: Callable[..., T], *args: Any) -> T:
        """For a background thread: run `function` on one core, which the main thread leaves to it."""
        torch.get_num_threads()  # torch sets a thread's number up at its first use, over whatever was set before
        torch.set_num_threads(1)
        self._aside.append(None)
        try:
            with self._claimed:  # the step under way still has that core, and would take ten times as long
                self._claimed.wait_for(lambda: self._left >= len(self._aside), _STEP_SECONDS)
            return function(*args)
        finally:
            self._aside.pop()

    def follow(self, model: torch.nn.Module) -> None:
        """Claim anew at each of the model's layers, forward and back: a pass takes seconds."""

        def passed(module: Any, args: Any, out: Any) -> None:
            self.claim()
            if isinstance(out, Tensor) and out.requires_grad:
                out.register_hook(lambda _: self.claim())

        for layer in model.modules() if self._marks else ():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.register_forward_hook(passed)

    def _leave(self, cores: float) -> None:
        with self._claimed:
            self._left = cores
            self._claimed.notify_all()
