"""Writes checkpoints in a background thread of each rank, while the next step's passes run.

The threads talk over a gloo group of their own, and never use the training communicator. They read the live weights
and Adam's state without a copy, so each update waits for them first.
"""

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from realsys.config import Job
from realsys.distributed import Follower, Leader
from realsys.launch.activity import Activity
from realsys.manifest import Checksums, Manifest, Written, describe
from realsys.models.cuda.streams import side_stream
from realsys.models.saved_adapter import open_adapter
from realsys.models.tokenizer import load_tokenizer
from realsys.protocol import OutOfStep, RunFailed
from realsys.runs.folder.best import BestFolder, criterion_of
from realsys.runs.folder.checkpoints import Checkpoints, State, fixed_inputs
from realsys.runs.folder.files import sync
from realsys.runs.folder.history import History
from realsys.training.checkpoint import add_merged, plan_weights, save_tensors
from realsys.training.rank import Rank

_EXIT_SECONDS = 5.0  # for a follower's thread to end, once rank 0 has gone or has told the followers to stop


class RankFiles:
    """One rank's part in a checkpoint. Rank 0 has all ranks call these methods, and gets their files' checksums."""

    def __init__(self, job: Job, rank: Rank) -> None:
        self._run, self._trainer, self._group = job.run, rank.trainer, rank.checkpoint_group
        self.random = torch.get_rng_state()
        self.merge = job.run.trainer.lora.merge if job.run.trainer.lora else None
        self._tokenizer = None if self._group.rank else load_tokenizer(job.model_folder)
        self._weights = None if self.merge == "never" else plan_weights(rank.trainer.policy)

    def save(self, folder: str, with_state: bool) -> Manifest:
        arguments = self._run.model, Path(folder), self.random, self._weights, self._group, with_state
        return self._written(Path(folder), lambda: save_tensors(self._trainer, self._tokenizer, *arguments))

    def add_merged(self, folder: str, is_live: bool) -> Manifest:
        """Unless the folder has the live adapter, no pass may be running, since a meta model is made to read it."""
        policy, settings = self._trainer.policy, self._run.trainer
        saved = None if is_live else open_adapter(policy.master, Path(folder), settings.lora, settings.freeze_vision)
        return self._written(Path(folder), lambda: add_merged(policy, Path(folder), self._weights, self._group, saved))

    def _written(self, folder: Path, write: Callable[[], list[str]]) -> Manifest:
        """On rank 0, this raises OSError if any rank's write has failed."""
        outcome: dict[str, Any]
        try:
            with side_stream(self._trainer.policy.device):
                names = write()
            sync(*(folder / name for name in names))
            outcome = {"files": {name: describe(folder / name, Checksums()) for name in names}}
        except (OSError, SafetensorError) as error:
            outcome = {"error": str(error)}
        outcomes = self._group.gather(outcome)
        for rank, each in enumerate(outcomes):
            if "error" in each:
                raise OSError(each["error"] + (f", on rank {rank}" if len(outcomes) > 1 else ""))
        return {name: Written(*fields) for each in outcomes for name, fields in each["files"].items()}


class CheckpointFollower:
    """For the ranks other than 0: a thread that writes this rank's files whenever rank 0 says so.

    It calls `fail` if it can't go on, since other ranks may be waiting for it.
    """

    def __init__(self, job: Job, rank: Rank, fail: Callable[[Exception], None]) -> None:
        files, self.activity = RankFiles(job, rank), Activity()

        def follow() -> None:
            try:
                with self.activity.watching():
                    Follower(rank.checkpoint_group, files).run()
            except Exception as error:
                fail(error)

        self._thread = threading.Thread(target=follow, name="realsys-checkpoints", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._thread.join(_EXIT_SECONDS)


class CheckpointWriter:
    """For rank 0: decides when a checkpoint is due, has all ranks write it, and gives it its name.

    It also keeps `best/`.
    """

    def __init__(self, job: Job, rank: Rank, step: int) -> None:
        self._run, self._files, self._group = job.run, RankFiles(job, rank), rank.checkpoint_group
        self._leader, self._checkpoints = Leader(self._group), Checkpoints(job.run.run_dir)
        self._digests, self.activity = fixed_inputs(job.digests), Activity()
        self.waited = 0.0  # the total seconds spent in `wait`
        self._saved_step, self._saved_at = step, time.monotonic()
        self._thread, self._writes = ThreadPoolExecutor(1, "realsys-checkpoints"), list[Future[None]]()
        self._stranded: Exception | None = None  # what left the ranks' threads in the middle of a write
        self._best = BestFolder(job.run.run_dir, criterion_of(job.run, job.digests))
        self._best.rewind(step)
        self._decided = -1  # the last step that has a draft for `best/`, or that needs none any more

    def is_due(self, step: int) -> bool:
        every, seconds = self._run.checkpoint.every, self._run.checkpoint.every_seconds
        return bool((seconds and time.monotonic() - self._saved_at >= seconds) or (every and step % every == 0))

    def save(self, state: State, final: bool = False) -> "Future[None]":
        self._saved_at = time.monotonic()
        write = functools.partial(self._write, state.copy(), torch.get_rng_state(), final)
        return self._submit(f"the checkpoint of step {state['step']}", write)

    def before_next_step(self, step: int) -> None:
        """If `step` is still being evaluated, write its weights beside the next step's passes, in case they win."""
        if self._run.checkpoint.best and self._run.evaluates(step) and step > self._decided:
            self._decided = step
            self._submit(f"the model of step {step}", lambda: self._best.write_draft(step, self._write_model))

    def evaluated(self, step: int, metrics: Mapping[str, float | None], live_step: int) -> "Future[None]":
        """Make `step` the best, if it is. Without a draft, the live weights serve only while no next step has begun."""
        if self._stranded:
            raise OutOfStep(f"a checkpoint was cut short: {self._stranded}")
        is_live, self._decided = self._decided < step == live_step, max(step, self._decided)
        earlier = list(self._writes)

        def judge() -> None:
            for write in earlier:  # the step must not be recorded as judged if its draft could not be written
                write.result()
            self._best.judge(step, metrics, self._write_model if is_live else None)

        return self._submit(f"the model of step {step}", judge)

    def save_unless_saved(self, state: State) -> None:
        concurrent.futures.wait(self._writes)
        if state["step"] > self._saved_step:
            self.save(state).result()

    def wait(self) -> None:
        """Block until all ranks have written. After a failed write this always raises, so the weights never move on."""
        started = time.monotonic()
        concurrent.futures.wait(self._writes)
        self._check_ranks()
        for write in self._writes:
            write.result()
        self._writes, self.waited = [], self.waited + time.monotonic() - started

    def stop_followers(self) -> None:
        concurrent.futures.wait(self._writes)
        with contextlib.suppress(RuntimeError):  # they have already exited
            self._check_ranks()
            self._leader.stop_followers()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError):
            self._best.discard_drafts()

    def _check_ranks(self) -> None:
        if self._stranded:
            raise RuntimeError(f"a checkpoint was cut short: {self._stranded}") from self._stranded

    def _submit(self, what: str, write: Callable[[], None]) -> "Future[None]":
        def watched() -> None:
            try:
                with self.activity.watching():
                    write()
            except OSError as error:
                raise RunFailed(f"{what} can't be written to {self._run.run_dir}: {error}") from None

        self._check_ranks()
        self._writes.append(self._thread.submit(watched))
        return self._writes[-1]

    def _write(self, state: State, random: Tensor, final: bool) -> None:
        run, step, files = self._run, state["step"], self._files
        files.random = random
        History(run.run_dir).flush()
        state = {**state, "trained_part": run.trainer.trained_part, "digests": self._digests}
        self._checkpoints.save(state, functools.partial(self._write_model, with_state=True), run.checkpoint.keep)
        self._best.prune()
        if final:
            if files.merge == "final" and run.checkpoint.best:  # first, since `final/` marks the run as finished
                self._best.add_files(functools.partial(self._add_merged, is_live=False))
            self._checkpoints.finish(
                step, run.trainer.goal, None if files.merge in (None, "never") else self._add_merged
            )
        self._saved_step, self._saved_at = step, time.monotonic()

    def _write_model(self, folder: Path, with_state: bool = False) -> Manifest:
        written = self._on_all_ranks(self._files.save, folder, with_state)
        return written | (self._add_merged(folder) if self._files.merge == "always" else {})

    def _add_merged(self, folder: Path, is_live: bool = True) -> Manifest:
        return self._on_all_ranks(self._files.add_merged, folder, is_live)

    def _on_all_ranks(self, write: Callable[[str, bool], Manifest], folder: Path, option: bool) -> Manifest:
        try:
            self._check_ranks()
            return self._leader.call(write, str(folder), option)
        except Exception as error:
            if isinstance(error, OSError) or self._group.size == 1:
                raise
            self._stranded = error  # the worker fails at its next save or update, and all ranks are restarted
            raise OutOfStep(f"a checkpoint was cut short: {error}") from error
