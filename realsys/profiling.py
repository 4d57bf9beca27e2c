"""Traces by torch's profiler of the steps that `profile.steps` lists, in Chrome's format."""

import contextlib
import os
import sys
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")

SERVER_PASSES = 32  # a trace of all of a step's decoding would take gigabytes
_is_tracing = False


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """A named range in the trace, if one is being made. It may also decorate a function that is not a generator."""
    with torch.profiler.record_function(name) if _is_tracing else contextlib.nullcontext():
        yield


class Tracer:
    """Traces the calling thread and its device, in the worker of that name."""

    def __init__(self, steps: Collection[int], run_dir: str, worker: str, device: torch.device) -> None:
        self._steps, self._folder, self._worker, self._device = (
            set(steps),
            Path(run_dir, "logs/profiles"),
            worker,
            device,
        )
        self._open = contextlib.ExitStack()
        self._step, self._passes = -1, 0  # what a server is generating for, and its passes for that so far

    def around(self, step: int, work: Generator[None, None, T]) -> Generator[None, None, T]:
        """For a trainer rank: `work`, traced if its step is listed."""
        with self._tracing(step) if step in self._steps else contextlib.nullcontext():
            return (yield from work)

    def before_pass(self, version: int) -> None:
        """For a server: trace the first passes with the weights that a listed step updates."""
        self._passes = self._passes + 1 if version + 1 == self._step else 0
        self._step = version + 1
        if self._passes in (0, SERVER_PASSES):
            self.close()
        if not self._passes and self._step in self._steps:
            self._open.enter_context(self._tracing(self._step))

    def close(self) -> None:
        self._open.close()

    @contextlib.contextmanager
    def _tracing(self, step: int) -> Iterator[None]:
        global _is_tracing
        kinds = torch.profiler.ProfilerActivity
        wanted = {kinds.CPU, kinds.CUDA} if self._device.type == "cuda" else {kinds.CPU}
        with torch.profiler.profile(activities=wanted & torch.profiler.supported_activities()) as profiler:
            _is_tracing = True
            try:
                with phase(f"step {step}"):
                    yield
            finally:
                _is_tracing = False
        path = self._folder / f"step_{step}_{self._worker}.json"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(draft := f"{path}.draft")
            os.replace(draft, path)
            print(f"the trace of step {step} is in {path}")
        except (OSError, RuntimeError) as error:  # a trace is not worth failing the step for
            print(f"warning: the trace of step {step} can't be written: {error}", file=sys.stderr)
