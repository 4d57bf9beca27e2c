"""`realsys eval --debug`: episodes run one at a time in the command's own process, where a debugger has the terminal.

The event loop has a thread of its own. The main thread scores, as in a reward's process, so that rewards may use
signals and start event loops.
"""

import asyncio
import bdb
import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from realsys.background import Background
from realsys.data.dataset import Row
from realsys.errors import RealsysError, printable
from realsys.models.named import NamedModels
from realsys.rewards.child import RewardScoring, describe_rewards, load_rewards
from realsys.rewards.pool import Outcomes
from realsys.rewards.process import RewardInfo, RewardSpecs

T = TypeVar("T")

NO_TIMEOUT = 30 * 86400.0
_CLOSE_SECONDS = 5.0  # the loop's thread may be waiting at a debugger's prompt
_main_thread: ContextVar["queue.SimpleQueue[Callable[[], None] | None] | None"] = ContextVar("debug", default=None)
_turn: ContextVar[contextlib.AsyncExitStack | None] = ContextVar("turn", default=None)


def is_debugging() -> bool:
    return _main_thread.get() is not None


def run_debugging(work: Coroutine[Any, Any, T]) -> T:
    calls = queue.SimpleQueue[Callable[[], None] | None]()
    token, background = _main_thread.set(calls), Background("evaluation")
    try:
        (future := background.submit(work)).add_done_callback(lambda _: calls.put(None))
        for call in iter(calls.get, None):
            call()
        return future.result()
    finally:
        _main_thread.reset(token)
        (closing := threading.Thread(target=background.close, daemon=True)).start()
        closing.join(_CLOSE_SECONDS)


async def show_failure(heading: str, problem: str) -> None:
    """Print a whole traceback. If it is that of the debugger's `quit`, end the command, and never return."""
    if problem.rstrip().endswith("BdbQuit"):
        await _quit()
    print(printable(f"{heading}: {problem}"), file=sys.stderr)


class OneAtATime:
    """Wraps the workflow of one group."""

    def __init__(self, workflow: Any) -> None:
        self._workflow, self._lock = workflow, asyncio.Lock()

    async def arun_episode(self, engine: Any, data: Row) -> Any:
        async with contextlib.AsyncExitStack() as turn:
            await turn.enter_async_context(self._lock)
            _turn.set(turn)
            try:
                return await self._workflow.arun_episode(engine, data)
            except bdb.BdbQuit:
                await _quit()


async def end_turn() -> None:
    """Let the next episode begin, since this one is about to wait for it."""
    if turn := _turn.get():
        await turn.aclose()


class RewardsInProcess:
    """Stands in for a `RewardProcessPool`."""

    def __init__(self, settings: RewardSpecs, models: NamedModels) -> None:
        self._settings, self._models, self._loop = settings, models, asyncio.Runner()

    async def start(self) -> RewardInfo:
        self._rewards = await _on_main_thread(lambda: load_rewards(self._settings))
        return describe_rewards(self._rewards)

    async def score_alone(self, rewards: list[int], group: bytes) -> Outcomes:
        def score() -> Outcomes:
            request = {"id": 0, "rewards": rewards, "group": group}
            try:
                return self._loop.run(RewardScoring(self._rewards, request, self._models).reply())["outcomes"]
            except SystemExit as error:
                return f"the reward called exit({error.code!r})"

        return await _on_main_thread(score)

    score_shared = score_alone

    def close(self) -> None:
        if calls := _main_thread.get():
            calls.put(self._loop.close)

    def dump_stacks(self) -> None:
        """Only a run's watchdog asks for them."""


async def _on_main_thread(function: Callable[[], T]) -> T:
    def call() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

    calls, result = _main_thread.get(), Future[T]()
    assert calls
    calls.put(call)
    return await asyncio.wrap_future(result)


async def _quit() -> None:
    """Raise in the main thread, where nothing takes the error for an episode's failure, and wait to be cancelled."""

    def end() -> None:
        raise RealsysError("the evaluation was ended in the debugger")

    calls = _main_thread.get()
    assert calls
    calls.put(end)
    await asyncio.Future()
