"""Rollouts for a user's own training loop. They run in the background, with the same staleness bound as a run."""

import asyncio
import atexit
import contextlib
import functools
import inspect
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.background import Background
from realsys.clients.llm_client import LLMClient, checked_version
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.config import DataConfig, Sampling
from realsys.config.base import Count, Positive, Section, Whole
from realsys.data.prompts import Prompts
from realsys.dispatch.failures import MAX_ATTEMPTS
from realsys.dispatch.gate import Limits
from realsys.errors import ConfigError, RealsysError
from realsys.rollout.batch import padded
from realsys.rollout.buffer import BufferedRow, Filter, RolloutBuffer, RolloutFailed
from realsys.rollout.deadline import clock_stopped
from realsys.rollout.episode import Episode, Timed, Workflow, WorkflowContext, WorkflowEngine
from realsys.rollout.group import Group, run_group
from realsys.rollout.outages import Outage, OutageGuard
from realsys.validation import validate
from realsys.weights.transports.process_group import named_tensors

PaddedBatch = dict[str, Tensor]

_log = logging.getLogger("realsys")


class RolloutTimeout(RealsysError, TimeoutError):
    """A wait timed out. The finished groups are kept for the next call."""


class _Options(Section):
    batch_size: Count
    max_staleness: Whole
    group_size: Count
    max_concurrent: Count | None
    gconfig: Sampling
    timeout: Positive
    outage_timeout: Positive
    pad_token_id: int


class RolloutEngine(WorkflowEngine):
    """Sizes are numbers of groups, over all ranks of `torch.distributed`. docs/library.md describes each method."""

    def __init__(
        self,
        client: LLMClient,
        batch_size: int,
        max_staleness: int = 2,
        *,
        group_size: int = 1,
        max_concurrent: int | None = None,
        gconfig: Sampling | Mapping[str, Any] | None = None,
        timeout: float = 600.0,
        outage_timeout: float = 600.0,
        pad_token_id: int = 0,
        tokenizer: Any = None,
    ) -> None:
        if not isinstance(client, LLMClient):
            raise ConfigError(f"client should come from realsys.make_client, not be {client!r:.60}")
        given = {name: value for name, value in locals().items() if name in _Options.model_fields}
        self._options = options = validate(_Options, given)
        self._rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if options.batch_size % ranks:
            raise ConfigError(f"a batch_size of {batch_size} can't be shared equally by {ranks} ranks")
        context = None if tokenizer is None else WorkflowContext(tokenizer, Prompts(tokenizer, DataConfig(train="")))
        super().__init__(options.gconfig, context)
        self._client = client
        concurrent = options.max_concurrent and max(1, options.max_concurrent // ranks)
        self._buffer = RolloutBuffer(Limits(options.batch_size // ranks, options.max_staleness, concurrent))
        self._buffer.version = client.get_version()
        self._buffer.catch_up()
        self._paused = False
        self._warned = False  # about servers that are ahead of this engine
        self._updates = 0  # weight updates in progress
        self._problems = 0  # failed episodes
        self._changed = asyncio.Event()  # wakes `_take`
        self._updating = asyncio.Lock()
        self._guard = OutageGuard(options.outage_timeout, "outage_timeout", _log.warning)
        self._outage: Outage | None = None  # kept until a wait raises it
        self._tasks: set[asyncio.Task[None]] = set()
        self._loader: tuple[Iterable[Any], Iterator[Any]] | None = None
        self._background = Background("rollout engine")
        atexit.register(self.destroy)

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        with clock_stopped():
            return await self._client.agenerate(request)

    def submit(self, data: Any, workflow: Workflow) -> None:
        self._check(workflow)
        self._change(lambda: self._buffer.add(data, workflow))

    def wait(self, count: int, timeout: float | None = None, should_accept: Filter | None = None) -> PaddedBatch:
        if type(count) is not int or count < 1:
            raise ConfigError(f"count should be a whole number from 1, not {count!r:.40}")
        groups = self._background.run(self._take(count, timeout, should_accept, lambda: False))
        return padded(groups, self._options.pad_token_id)

    def rollout_batch(self, data: Iterable[Any], workflow: Workflow, timeout: float | None = None) -> PaddedBatch:
        self._check(workflow)
        return padded(self._background.run(self._run_all(list(data), workflow, timeout)), self._options.pad_token_id)

    def prepare_batch(
        self,
        dataloader: Iterable[Any],
        workflow: Workflow,
        should_accept: Filter | None = None,
        timeout: float | None = None,
    ) -> PaddedBatch:
        def room() -> int:  # queue one batch more than may run, so that rows can start right after an update
            return max(0, limits.horizon + limits.batch_size - len(buffer.waiting) - len(buffer.leases))

        def needs_rows() -> bool:
            return not exhausted and room() > 0

        if not self._loader or self._loader[0] is not dataloader:
            self._loader = dataloader, _rows(dataloader)
        buffer, limits, rows = self._buffer, self._buffer.limits, self._loader[1]
        exhausted = False
        started = time.monotonic()
        self._change(buffer.catch_up)
        while True:
            # Read in the caller's thread, as data loaders expect. Read a bounded number, since rows may fail at once.
            fed = list(itertools.islice(rows, wanted := room()))
            for row in fed:
                self.submit(row, workflow)
            exhausted = len(fed) < wanted
            if exhausted and len(buffer.waiting) + len(buffer.leases) < limits.batch_size:
                raise RolloutFailed("the data loader has no more rows")
            left = None if timeout is None else max(0, timeout - (time.monotonic() - started))
            if groups := self._background.run(self._take(limits.batch_size, left, should_accept, needs_rows)):
                return padded(groups, self._options.pad_token_id)

    def update_weights(self, meta: Any, version: int | None = None) -> Future[int]:
        """`meta` is a folder, a module, or tensors by name. Tensors are copied now, and sent over a process group."""
        send: Any = self._client.aupdate_weights_from_disk
        if not isinstance(meta, str | os.PathLike):
            send = self._client.aupdate_weights_from_distributed
            meta = {name: tensor.detach().clone() for name, tensor in named_tensors(meta).items()}

        async def update() -> int:
            self._updates += 1
            try:
                async with self._updating:
                    self._buffer.version = await send(meta, self._buffer.version + 1 if version is None else version)
                    return self._buffer.version
            finally:
                self._updates -= 1
                self._dispatch()

        return self._background.submit(update())

    def pause(self) -> None:
        """Start no new groups. Running groups continue."""
        self._change(lambda: setattr(self, "_paused", True))

    def resume(self) -> None:
        self._change(lambda: setattr(self, "_paused", False))

    def get_capacity(self) -> int:
        return self._buffer.capacity

    def get_version(self) -> int:
        return self._buffer.version

    def set_version(self, version: int) -> None:
        """Renumber the weights that the servers hold, once the updates in progress have finished."""

        async def relabel() -> None:
            async with self._updating:
                await self._client.aset_version(version, notify_servers=self._rank == 0)
                self._buffer.version = version
            self._dispatch()

        checked_version(version)
        self._background.run(relabel())

    def destroy(self) -> None:
        """Cancel all rollouts. The client stays open."""
        atexit.unregister(self.destroy)
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.destroy()

    def _check(self, workflow: Workflow) -> None:
        _check_workflow(workflow)
        if getattr(workflow, "has_tools", False):
            self.chat_template.check_tools()

    def _change(self, change: Callable[[], None]) -> None:
        async def run() -> None:
            change()
            self._dispatch()

        self._background.run(run())

    def _dispatch(self) -> None:
        self._changed.set()
        self._start()

    def _start(self) -> None:
        async def run(entry: BufferedRow) -> None:
            try:
                self._buffer.hand_in(entry, await self._attempt(entry.data, entry.workflow, entry.attempts))
            except Outage as outage:
                self._outage = outage
                self._buffer.put_back(entry)
            self._dispatch()

        if self._paused or self._outage or self._background.closed:
            return
        for entry in self._buffer.admit():
            self._tasks.add(task := asyncio.create_task(run(entry)))
            task.add_done_callback(self._tasks.discard)

    async def _attempt(self, data: Any, workflow: Workflow, attempts: int) -> Group:
        def episodes(count: int) -> Any:
            return functools.partial(run_group, Timed(workflow, self._options.timeout), None, data, [self] * count)

        group = await self._guard.run(type(workflow), episodes(self._options.group_size), episodes(1), attempts)
        oldest, own = group.report()["oldest"] or 0, self._buffer.version
        if oldest > own + 1 + self._updates and not self._warned:  # another rank may be one ahead
            self._warned = True
            _log.warning("the servers hold version %d and this engine is at %d: are they another run's?", oldest, own)
        for problem in group.problems:
            self._problems += 1
            # Log the first failure, and then the 16th, 32nd, 64th and so on.
            if self._problems == 1 or (self._problems >= 16 and self._problems.bit_count() == 1):
                _log.warning("an episode failed and is left out (%d so far): %s", self._problems, problem)
        return group

    async def _take(
        self, count: int, timeout: float | None, should_accept: Filter | None, needs_rows: Callable[[], bool]
    ) -> list[list[Episode]]:
        """Wait for `count` groups. Returns an empty list as soon as `needs_rows()` is true."""
        buffer, loop = self._buffer, asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while True:
            self._changed.clear()
            if outage := self._outage:
                self._outage = None
                raise RolloutFailed(str(outage))
            groups = buffer.take(count, should_accept)
            self._start()
            if groups or (needs_rows() and (deadline is None or loop.time() < deadline)):
                return groups or []
            idle = not buffer.running and not self._updates
            if idle and buffer.given_up and not buffer.waiting:
                failed, buffer.given_up = buffer.given_up, 0
                last = buffer.streaks.last_error
                raise RolloutFailed(f"{failed} rows failed {MAX_ATTEMPTS} times. The last:\n{last}")
            if idle and timeout is None:
                raise RolloutTimeout(f"waiting for {count} groups would never end: {self._describe_wait()}")
            if deadline is not None and loop.time() >= deadline:
                raise RolloutTimeout(f"{count} groups were not ready in time: {self._describe_wait()}")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()

    def _describe_wait(self) -> str:
        buffer = self._buffer
        finished = len(buffer.leases) - buffer.running
        state = f"{finished} are finished, {buffer.running} run and {len(buffer.waiting)} wait"
        if buffer.running or self._updates:
            return state
        if not buffer.waiting:
            return f"{state}; submit more rows"
        if self._paused:
            return f"{state}, and the engine is paused"
        return f"{state}, since max_staleness admits no more at version {buffer.version}; call update_weights"

    async def _run_all(self, rows: list[Any], workflow: Workflow, timeout: float | None) -> list[list[Episode]]:
        slots = asyncio.Semaphore(self._buffer.limits.max_concurrent or len(rows))

        async def run(data: Any) -> Group:
            async with slots:
                for attempts in range(MAX_ATTEMPTS):
                    if not (group := await self._attempt(data, workflow, attempts)).failed:
                        return group
            raise RolloutFailed(f"the row {data!r:.80} failed {MAX_ATTEMPTS} times. The last:\n{group.problems[-1]}")

        tasks = [asyncio.create_task(run(data)) for data in rows]
        try:
            async with asyncio.timeout(timeout):
                return [group.episodes for group in await asyncio.gather(*tasks)]
        except Outage as outage:
            raise RolloutFailed(str(outage)) from None
        except TimeoutError:
            raise RolloutTimeout(f"the {len(rows)} rows did not end in {timeout:g} s, and are cancelled") from None
        finally:
            for task in tasks:
                task.cancel()


def _check_workflow(workflow: Any) -> None:
    if isinstance(workflow, type) or not inspect.iscoroutinefunction(getattr(workflow, "arun_episode", None)):
        raise ConfigError(
            f"a workflow is an object with `async def arun_episode(self, engine, data)`, not {workflow!r}"
        )


def _rows(dataloader: Iterable[Any]) -> Iterator[Any]:
    """Yield rows epoch after epoch, until an epoch is empty. An item that is a list is a batch of rows."""
    collates = isinstance(dataloader, torch.utils.data.DataLoader) and dataloader.batch_sampler is not None
    empty = False
    while not empty:
        empty = True
        for item in dataloader:
            if collates and not isinstance(item, list):
                raise ConfigError("the data loader should give lists of rows: make it with collate_fn=list")
            for row in item if isinstance(item, list) else [item]:
                empty = False
                yield row
