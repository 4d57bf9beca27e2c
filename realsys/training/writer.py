"""The first rank's part in publishing: it has every rank publish its shard, and lists the shards as a version."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from realsys.config import Job
from realsys.control.errors import RemoteError, is_error
from realsys.control.security import Secret
from realsys.models.loading import vocabulary_size
from realsys.models.tokenizer import load_tokenizer
from realsys.protocol import RunFailed, Version
from realsys.training.rank import RANK_SECONDS, Rank
from realsys.weights.endpoint import Connection
from realsys.weights.probe import probe_ids
from realsys.weights.version import version_of


class Writer:
    """The ranks' threads read the live weights without a copy, so each optimiser update calls `wait` first.

    `sources` are the endpoints of the ranks' publishers.
    """

    def __init__(self, job: Job, rank: Rank, rollback: int, secret: Secret, sources: list[str]) -> None:
        self._rank, self._sources, self.rollback = rank, sources, rollback
        # The last two by number, or one once the next may have overwritten it. The first call asks for the shards.
        self.versions: dict[int, Callable[[], Future[Version]]] = {}
        self.waited = 0.0  # the total seconds spent in `wait`
        self._probe = probe_ids(load_tokenizer(job.model_folder), vocabulary_size(rank.trainer.policy.model))
        self._has_servers = job.run.servers > 0
        self._overwrites = rank.device.type == "cuda" and job.keeps_device_copy
        self._connection, self._thread = Connection(secret, None, None), ThreadPoolExecutor(1, "realsys-writer")

    def publish(self, number: int) -> None:
        """Have the ranks begin to publish, and score the probe meanwhile: the model is not safe in two threads.

        A rank that would overwrite the previous version defers it until `version` or `wait` is called.
        """
        if not self._has_servers:
            return
        self._rank.leader.call(self._rank.publish, self.rollback, number)
        # Scoring takes all ranks, so once it returns, every rank has had the call above.
        logprobs = self._rank.leader.call(self._rank.score, self._probe)
        self.versions = {key: version for key, version in self.versions.items() if key == number - 1}
        self.versions[number] = functools.cache(lambda: self._thread.submit(self._collect, number, logprobs))

    def version(self, number: int) -> "Future[Version]":
        """Calling this tells the writer that no server needs an earlier version any more."""
        if self._overwrites:
            self.versions = {key: version for key, version in self.versions.items() if key >= number}
        return self.versions[number]()

    def release(self, number: int) -> None:
        for source in self._sources:
            self._connection.ask(source, "release", (self.rollback, number))

    def ping_ranks(self) -> "Future[Any]":
        """Fails if a rank has died."""
        return self._thread.submit(self._ask_all, "ping", 0)

    def wait(self) -> None:
        """Block until every shard is published. After a failed write it always raises, so the weights never change."""
        started = time.monotonic()
        if self.versions:
            self.version(max(self.versions)).result()
        self.waited += time.monotonic() - started

    def close(self) -> None:
        self._connection.close()
        self._thread.shutdown(cancel_futures=True)

    def _collect(self, number: int, logprobs: list[float]) -> Version:
        try:
            fields = version_of((self.rollback, number), self._ask_all("shard", number, RANK_SECONDS))
        except RemoteError as error:
            raise RunFailed(error.message) if is_error(error, RunFailed) else error from None
        return cast(Version, fields | {"probe_ids": self._probe, "probe_logprobs": logprobs})

    def _ask_all(self, command: str, number: int, seconds: float = 0) -> list[Any]:
        key = self.rollback, number
        replies = [self._connection.ask(source, command, key, extra_seconds=seconds) for source in self._sources]
        return [reply.result() for reply in replies]
