"""Calling users' tools, environments, agents and filters, off the event loop that generation uses."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from realsys.background import Background
from realsys.errors import ConfigError, RealsysError
from realsys.loading import load_object
from realsys.rollout.deadline import clock_stopped
from realsys.rollout.debugging import is_debugging


class TooSlow(RealsysError):
    pass


class _Abandoned(BaseException):
    """Raised in a thread whose call has been cancelled or has timed out."""


def load_callable(spec: str) -> Callable[..., Any]:
    if not callable(found := load_object(spec)):
        raise ConfigError(f"{spec} is not a function or a class")
    return found


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


class Caller:
    """Runs one episode's user code. Its sync functions share one thread, as a database connection may require.

    The coroutines of all callers share a separate event loop, so one that blocks does not stall generation.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()

    async def call(self, function: Callable[[], Any]) -> Any:
        try:
            result = function() if inspect.iscoroutinefunction(function) else await self._in_thread(function)
            return await _loop().arun(_awaited(result)) if inspect.isawaitable(result) else result
        except SystemExit as error:
            raise _exited(error) from error

    async def within(
        self, seconds: float, setting: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call `function` with a timeout of its own. The episode's timeout is suspended meanwhile."""
        try:
            with clock_stopped():
                async with asyncio.timeout(None if is_debugging() else seconds) as limit:
                    return await self.call(functools.partial(function, *args, **kwargs))
        except TimeoutError:
            if not limit.expired():
                raise
            raise TooSlow(f"{name_of(function)} took over {seconds:g} s ({setting})") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._release_thread()

    def _release_thread(self) -> None:
        self._calls.put(None)
        self._thread, self._calls = None, queue.SimpleQueue()

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        if not (thread := self._thread):
            thread = self._thread = threading.Thread(target=_run_calls, args=[self._calls], daemon=True)
            thread.start()
        self._calls.put((function, result := Future[Any]()))
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            # A thread can't be killed, and one that spins in Python would hog the GIL. So raise an exception in it.
            if not result.cancel() and thread.ident and thread.is_alive():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_Abandoned))
            self._release_thread()
            raise


def _run_calls(calls: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
    with contextlib.suppress(_Abandoned):
        for function, result in iter(calls.get, None):
            if not result.set_running_or_notify_cancel():
                continue
            try:
                result.set_result(function())
            except StopIteration:  # an asyncio future refuses this exception, and would never complete
                result.set_exception(RuntimeError(traceback.format_exc()))
            except (Exception, SystemExit) as error:
                result.set_exception(error)


@functools.cache
def _loop() -> Background:
    return Background("users' code")


async def _awaited(result: Any) -> Any:
    try:
        return await result
    except SystemExit as error:
        raise _exited(error) from error


def _exited(error: SystemExit) -> RuntimeError:
    return RuntimeError(f"it called exit({error.code!r})")
