"""Connects the HTTP handlers to the engine's thread. Handlers submit sequences and jobs, and are told of progress."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

from realsys.limits import MAX_QUEUED_PIXEL_BYTES
from realsys.models.vision import pixel_bytes
from realsys.serving.api.http import HttpServer, Refusal
from realsys.serving.api.prompts import Preparer
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence

MAX_QUEUED = 16384

T = TypeVar("T")


class Frontend:
    """The engine's thread calls `poll`, and `wake` wakes that thread. All other methods are for the HTTP handlers."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        http: HttpServer,
        wake: Callable[[], None],
        name: str = "",
        max_queued: int = MAX_QUEUED,
        tool_format: Any = None,
        sampling_masks: bool = False,
    ) -> None:
        self.sampling_masks = sampling_masks  # whether vLLM's route for token ids returns them
        self.engine, self.tokenizer, self.http, self.name = engine, tokenizer, http, name
        self.preparer = Preparer(engine, tokenizer, tool_format)
        self.special_ids = frozenset(token for token, word in tokenizer.added_tokens_decoder.items() if word.special)
        self._wake, self._max_queued = wake, max_queued
        self._listeners: dict[Sequence, tuple[asyncio.Event, int | None]] = {}
        self._jobs: collections.deque[tuple[Callable[[], bool], Callable[[], Any], Future[Any]]] = collections.deque()
        if engine.ranks:
            engine.ranks.watch(wake)

    def poll(self) -> bool:
        """Run one engine step, and then the jobs that are due. Returns whether there is more to do."""
        if self.engine.ranks:
            self.engine.ranks.check()
        if self.engine.busy:
            self.engine.cores.claim()
        self._notify_listeners(self.engine.step())
        for _ in range(len(self._jobs)):
            due, job, future = self._jobs.popleft()
            if not due():
                self._jobs.append((due, job, future))
            elif future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
        if not self.engine.busy:
            self.engine.cores.release()
        return self.engine.busy or self.engine.has_cancelled

    async def between_steps(self, job: Callable[[], T], once: Callable[[], bool] = lambda: True) -> T:
        future: Future[T] = Future()
        self._jobs.append((once, job, future))
        self._wake()
        return await asyncio.wrap_future(future)

    @contextlib.contextmanager
    def generating(self, sequences: list[Sequence], interval: int | None) -> Iterator[asyncio.Event]:
        """Run all of `sequences` or none. The event is set when one ends, and at every `interval` tokens."""
        self._check_room(sequences)
        progress = asyncio.Event()
        self._listeners.update(dict.fromkeys(sequences, (progress, interval)))
        self.engine.waiting.extend(sequences)
        self._wake()
        try:
            yield progress
        finally:
            self._cancel([sequence for sequence in sequences if not sequence.finish])
            for sequence in sequences:
                del self._listeners[sequence]

    async def abort(self, chosen: Callable[[Sequence], bool] = lambda _: True) -> int:
        """End requests with what they have so far. Returns how many, once they have ended."""
        sequences = [sequence for sequence in self._listeners if not sequence.finish and chosen(sequence)]
        self._cancel(sequences)
        await self.between_steps(lambda: None, lambda: all(sequence.finish for sequence in sequences))
        return len(sequences)

    async def pause(self, running: Literal["abort", "finish", "retract", "keep"]) -> None:
        """New requests are held until `resume`."""
        engine = self.engine
        if running == "finish" and engine.paused != "frozen":
            engine.paused = "draining"
            await self.between_steps(lambda: None, lambda: engine.drained or engine.paused != "draining")
            return
        engine.paused = "frozen"
        if running == "abort":
            await self.abort()
        else:
            await self.between_steps(engine.retract if running == "retract" else lambda: None)

    def resume(self) -> None:
        self.engine.paused = None
        self._wake()

    def _cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.cancelled = True
        if sequences:
            self.engine.has_cancelled = True
            self._wake()

    def _check_room(self, sequences: list[Sequence]) -> None:
        if self.engine.version is None:
            raise Refusal(503, "the server has no verified weights loaded; try again")
        if len(sequences) > self._max_queued:
            raise Refusal(400, f"the number of prompts times n is over the queue's {self._max_queued} places")
        if len(self.engine.waiting) + len(sequences) > self._max_queued:
            raise Refusal(503, f"the queue of {self._max_queued} requests is full; try again")
        has_images = any(sequence.images for sequence in sequences)
        if has_images and pixel_bytes(sequence.images for sequence in self._listeners) > MAX_QUEUED_PIXEL_BYTES:
            raise Refusal(503, "the queue is full of images; try again")

    def _notify_listeners(self, sequences: list[Sequence]) -> None:
        due = set()
        for sequence in sequences:
            progress, interval = self._listeners.get(sequence, (None, None))
            count = len(sequence.output)
            if progress and (sequence.finish or (interval and (count == 1 or count % interval == 0))):
                due.add(progress)
        if due:
            self.http.background.loop.call_soon_threadsafe(_set_all, due)


def _set_all(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
