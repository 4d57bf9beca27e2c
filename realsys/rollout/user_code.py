"""Calling users' tools, environments, agents and filters, away from the loop that their episodes generate on."""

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


class TooSlow(RealsysError):
    pass


class _Abandoned(BaseException):
    """Raised in a thread whose result nobody waits for any longer."""


def load_callable(spec: str) -> Callable[..., Any]:
    if not callable(found := load_object(spec)):
        raise ConfigError(f"{spec} is not a function or a class")
    return found


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


class Caller:
    """Plain functions share one thread, to which a database connection may be tied.

    The coroutines of all callers share one loop, where one that blocks holds up only the others.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._orders = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()

    async def call(self, function: Callable[[], Any]) -> Any:
        try:
            result = function() if inspect.iscoroutinefunction(function) else await self._in_thread(function)
            return await _loop().hop(_awaited(result)) if inspect.isawaitable(result) else result
        except SystemExit as error:
            raise _exited(error) from error

    async def within(
        self, seconds: float, setting: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """It has this deadline in place of its episode's."""
        try:
            with clock_stopped():
                async with asyncio.timeout(seconds) as limit:
                    return await self.call(functools.partial(function, *args, **kwargs))
        except TimeoutError:
            if not limit.expired():
                raise
            raise TooSlow(f"{name_of(function)} took over {seconds:g} s ({setting})") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._dismiss()

    def _dismiss(self) -> None:
        self._orders.put(None)
        self._thread, self._orders = None, queue.SimpleQueue()

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        if not (thread := self._thread):
            thread = self._thread = threading.Thread(target=_obey, args=[self._orders], daemon=True)
            thread.start()
        self._orders.put((function, result := Future[Any]()))
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            # A thread can't be killed, but one that spins in Python would take the interpreter from everyone for ever.
            if not result.cancel() and thread.ident and thread.is_alive():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_Abandoned))
            self._dismiss()
            raise


def _obey(orders: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
    with contextlib.suppress(_Abandoned):
        for function, result in iter(orders.get, None):
            if not result.set_running_or_notify_cancel():
                continue
            try:
                result.set_result(function())
            except StopIteration:  # asyncio refuses to carry it, and would wait for ever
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
