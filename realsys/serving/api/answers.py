"""Runs a request's sequences, and returns their output whole or as server-sent events."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterable
from typing import Any

from aiohttp import web

from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Refusal
from realsys.serving.api.prompts import RequestPrompt
from realsys.serving.engine.sequence import Sequence
from realsys.serving.guidance import GUIDANCE_FAILED
from realsys.serving.text import Detokenizer, without_partial_stop

KEEPALIVE_SECONDS = 1.0
BUSY, DONE = b": busy\n\n", b"data: [DONE]\n\n"

StreamEvent = dict[str, Any]


class Answer:
    """A stable view of a sequence that the engine is still appending to. Tokens from `start` to `end` are new."""

    def __init__(self, index: int, prompt: RequestPrompt, sequence: Sequence, frontend: Frontend) -> None:
        self.index, self.prompt, self.sequence, self._tokenizer = index, prompt, sequence, frontend.tokenizer
        self.start = self.end = 0
        self.finish: str | None = None
        self.began = time.monotonic()
        self._shown = 0
        skipped = frontend.special_ids if prompt.settings.skip_special_tokens else frozenset()
        self._skipped = skipped if prompt.skipped_ids is None else prompt.skipped_ids
        self._detokenizer, self._text, self._decoded = Detokenizer(frontend.tokenizer, self._skipped), "", 0

    def advance(self) -> bool:
        """Catch up with the engine's output.

        Returns whether there are new tokens, or the sequence has just finished.
        """
        if self.finish:
            return False
        self.finish = self.sequence.finish  # read first, or the last tokens could be missed
        self.start, self.end = self.end, len(self.sequence.versions)
        return bool(self.finish) or self.end > self.start

    def text(self) -> str:
        """The decoded text. Until the sequence finishes, only the prefix that can no longer change."""
        if not self.finish:
            self._text += self._detokenizer.add(self.sequence.output[self._decoded : self.end])
            self._decoded = self.end
            return without_partial_stop(self._text, self.prompt.settings.stop)
        settings, matched = self.prompt.settings, self.sequence.matched if self.finish == "stop" else None
        keep = settings.include_stop_str_in_output
        drop_stop_token = isinstance(matched, int) and not keep
        ids = self.sequence.output[: self.end - 1 if drop_stop_token else self.end]
        text = self._tokenizer.decode([token for token in ids if token not in self._skipped])
        if isinstance(matched, str) and (place := text.rfind(matched)) >= 0:
            return text[: place + len(matched)] if keep else text[:place]
        return text

    def failure(self) -> Refusal:
        """The error to send: 400 if the request's regex or schema led to a dead end, and otherwise 500."""
        return Refusal(400 if self.sequence.error.startswith(GUIDANCE_FAILED) else 500, self.sequence.error)

    def unsent(self, text: str) -> str:
        """The part of `text` that no earlier call has returned."""
        new, self._shown = text[self._shown :], max(self._shown, len(text))
        return new

    def spans(self, start: int) -> list[dict[str, Any]]:
        """Which version sampled which tokens."""
        spans = []
        for version, run in itertools.groupby(self.sequence.versions[start : self.end]):
            end = start + len(list(run))
            spans.append({"version": str(version), "start": start, "end": end})
            start = end
        return spans

    def ranked(self, position: int) -> list[tuple[int, float]]:
        """The top tokens at a position with their log-probabilities, plus the sampled token if it is not among them."""
        sequence = self.sequence
        best = dict(sequence.best[position].tolist() if sequence.top_logprobs else ())
        return list((best | {sequence.output[position]: sequence.logprobs[position]}).items())


async def prepare(frontend: Frontend, prompts: list[RequestPrompt]) -> list[Answer]:
    groups = await frontend.preparer.prepare(prompts)
    pairs = ((prompt, sequence) for prompt, group in zip(prompts, groups, strict=True) for sequence in group)
    return [Answer(index, *pair, frontend) for index, pair in enumerate(pairs)]


async def finish(frontend: Frontend, answers: list[Answer], *, may_abort: bool = True) -> None:
    """Run the answers to their end.

    Pass `may_abort=False` for a dialect that can't report an aborted answer. An abort is then a 503 error.
    """
    with frontend.generating([answer.sequence for answer in answers], None) as progress:
        while not all(answer.sequence.finish for answer in answers):
            await progress.wait()
            progress.clear()
    for answer in answers:
        answer.advance()
        if answer.finish == "error":
            raise answer.failure()
        if answer.finish == "abort" and not may_abort:
            raise Refusal(503, "the request was aborted; try again")


async def stream(
    request: web.Request,
    frontend: Frontend,
    answers: list[Answer],
    events: Callable[[Answer], Iterable[StreamEvent]],
    *,
    interval: int = 1,
    last: Callable[[], Iterable[StreamEvent]] = tuple,
) -> web.StreamResponse:
    response, engine = event_stream(), frontend.engine
    sequences, generated = [answer.sequence for answer in answers], engine.generated
    with (
        frontend.generating(sequences, interval) as progress,
        contextlib.suppress(ConnectionError),  # the client has gone
    ):
        await response.prepare(request)
        written = time.monotonic()
        while not all(answer.finish for answer in answers):
            try:
                async with asyncio.timeout(KEEPALIVE_SECONDS):
                    await progress.wait()
            except TimeoutError:
                # Send a keep-alive only if the engine is advancing, paused or asleep, so that a client can detect a
                # stall.
                before, generated = generated, engine.generated
                if generated != before or engine.paused or engine.asleep:
                    await response.write(BUSY)
                continue
            progress.clear()
            grown = [answer for answer in answers if answer.advance()]
            if failed := next((answer for answer in grown if answer.finish == "error"), None):
                await response.write_eof(encode([failed.failure().body]) + DONE)
                return response
            data = encode(event for answer in grown for event in events(answer))
            if data or time.monotonic() - written > KEEPALIVE_SECONDS:  # a dialect may leave events out
                await response.write(data or BUSY)
                written = time.monotonic()
        await response.write_eof(encode(last()) + DONE)
    return response


def event_stream() -> web.StreamResponse:
    return web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})


def encode(events: Iterable[StreamEvent]) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
