"""Writes checkpoints in a background thread, while the next step's passes run."""

import concurrent.futures
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from realsys.config import Job
from realsys.launch.activity import Activity
from realsys.models.tokenizer import load_tokenizer
from realsys.protocol import RunFailed
from realsys.runs.folder.checkpoints import Checkpoints, State
from realsys.runs.folder.history import History
from realsys.training.checkpoint import Tensors, add_merged, save_tensors
from realsys.training.rank import Rank


class CheckpointWriter:
    """The thread reads the live weights and Adam's state without a copy, so each update calls `wait` first."""

    def __init__(self, job: Job, rank: Rank, step: int) -> None:
        self._run, self._rank, self._trainer = job.run, rank, rank.trainer
        self.activity = Activity()
        self.waited = 0.0  # the total seconds spent in `wait`
        self._tokenizer = load_tokenizer(job.model_folder)
        self._checkpoints = Checkpoints(job.run.run_dir)
        self._saved_step, self._saved_at = step, time.monotonic()
        self._thread, self._writes = ThreadPoolExecutor(1, "realsys-checkpoints"), list[Future[None]]()

    def is_due(self, step: int) -> bool:
        every, seconds = self._run.checkpoint.every, self._run.checkpoint.every_seconds
        return bool((seconds and time.monotonic() - self._saved_at >= seconds) or (every and step % every == 0))

    def save(self, state: State, final: bool = False) -> "Future[None]":
        self._saved_at = time.monotonic()
        with self.activity.watching():
            gathered = None
            if self._rank.process_group.size > 1:
                gathered = self._rank.leader.call(self._rank.checkpoint_tensors)
        write = self.activity.watching()(self._write_checkpoint)
        self._writes.append(self._thread.submit(write, state.copy(), torch.get_rng_state(), gathered, final))
        return self._writes[-1]

    def save_unless_saved(self, state: State) -> None:
        concurrent.futures.wait(self._writes)
        if state["step"] > self._saved_step:
            self.save(state).result()

    def wait(self) -> None:
        """Block until all writes have ended. After a failed write this always raises, so the weights never move on."""
        started = time.monotonic()
        for write in self._writes:
            write.result()
        self._writes, self.waited = [], self.waited + time.monotonic() - started

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _write_checkpoint(self, state: State, random: Tensor, gathered: Tensors | None, final: bool) -> None:
        run, step, checkpoints = self._run, state["step"], self._checkpoints
        merge = run.trainer.lora.merge if run.trainer.lora else "never"
        merged = None if merge == "never" else functools.partial(add_merged, self._trainer.policy)

        def tensors(folder: Path) -> None:
            save_tensors(self._trainer, self._tokenizer, run.model, folder, random, gathered)
            if merged and merge == "always":
                merged(folder)

        try:
            History(run.run_dir).flush()
            checkpoints.save({**state, "trained_part": run.trainer.trained_part}, tensors, run.checkpoint.keep)
            if final:
                checkpoints.finish(step, run.trainer.goal, merged)
        except (OSError, SafetensorError) as error:
            raise RunFailed(f"the checkpoint of step {step} can't be written to {run.run_dir}: {error}") from None
        self._saved_step, self._saved_at = step, time.monotonic()
