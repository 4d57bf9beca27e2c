"""Publishes weights in a background thread, while the next step's passes run."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from realsys.config import Job
from realsys.control.security import Secret
from realsys.launch.activity import Activity
from realsys.models.loading import vocabulary_size
from realsys.models.tokenizer import load_tokenizer
from realsys.protocol import RunFailed, Version
from realsys.training.rank import Rank
from realsys.weights.probe import probe_ids
from realsys.weights.sync import Publisher


class Writer:
    """The thread reads the live weights without a copy, so each optimiser update calls `wait` first.

    With several ranks, the shards are first gathered in the caller's thread.
    """

    def __init__(self, job: Job, rank: Rank, rollback: int, secret: Secret, host: str) -> None:
        self._folder, self._rank = job.weights_folder, rank
        self.rollback, self.activity = rollback, Activity()
        self.versions: dict[int, Future[Version]] = {}  # the last two by number, or one if publishing overwrites
        self.waited = 0.0  # the total seconds spent in `wait`
        self._tokenizer = load_tokenizer(job.model_folder)
        self._probe = probe_ids(self._tokenizer, vocabulary_size(rank.trainer.policy.model))
        # Other servers take their weights from the host's memory, so a copy on the GPU would be of no use to them.
        on_gpu = job.run.server.backend == "builtin" and job.run.server.tensor_parallel == 1
        self._publisher = Publisher(self._folder, secret, host, ipc=on_gpu and job.run.network.local_transports)
        self._deferred: tuple[int, Callable[[], None]] | None = None  # a version's number, and what publishes it
        self._thread, self._writes = ThreadPoolExecutor(1, "realsys-writer"), list[Future[Any]]()

    def publish(self, number: int) -> None:
        """Begin to publish the weights, and score the probe meanwhile: the model is not safe in two threads.

        If publishing overwrites the previous version, it is deferred until `version` or `wait` is called.
        So a server can always fetch the version that the manager tells it to.
        """
        weights, scored = self._rank.leader.call(self._rank.weights), Future[list[float]]()
        self.versions = {key: version for key, version in self.versions.items() if key == number - 1}
        self.versions[number] = version = Future[Version]()
        self._deferred = number, functools.partial(self._publish, number, weights, scored, version)
        if not self._publisher.overwrites:
            self._start_deferred()
        try:
            scored.set_result(self._rank.leader.call(self._rank.score, self._probe))
        finally:
            scored.cancel()  # if the scoring has failed, the writing thread must not wait for it

    def version(self, number: int) -> "Future[Version]":
        """Calling this tells the writer that no server needs an earlier version any more."""
        if self._deferred and self._deferred[0] == number:
            self._start_deferred()
        return self.versions[number]

    def release(self, number: int) -> None:
        self._start(self._publisher.release, (self.rollback, number))

    def wait(self) -> None:
        """Block until all writes have ended. After a failed write this always raises, so the weights never move on."""
        started = time.monotonic()
        self._start_deferred()
        for write in self._writes:
            write.result()
        self._writes, self.waited = [], self.waited + time.monotonic() - started

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._publisher.close()

    def _start(self, write: Callable[..., Any], *args: Any) -> "Future[Any]":
        self._writes.append(self._thread.submit(self.activity.watching()(write), *args))
        return self._writes[-1]

    def _start_deferred(self) -> None:
        if self._deferred:
            (number, publish), self._deferred = self._deferred, None
            if self._publisher.overwrites:
                self.versions = {number: self.versions[number]}
            self._start(publish)

    def _publish(
        self, number: int, weights: dict[str, Tensor], scored: "Future[list[float]]", version: "Future[Any]"
    ) -> None:
        try:
            fields = self._publisher.publish((self.rollback, number), weights)
            version.set_result(fields | {"probe_ids": self._probe, "probe_logprobs": scored.result()})
        except OSError as error:
            version.set_exception(RunFailed(f"version {number} can't be written to {self._folder}: {error}"))
        except Exception as error:
            version.set_exception(error)
        version.result()  # so that `wait` raises too
