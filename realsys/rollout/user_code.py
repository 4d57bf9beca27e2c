"""Calling users' tools, environments, agents and filters, away from the loop that their episodes generate on."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from realsys.background import Background, in_thread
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


def taken_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that the function has a place for."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


async def call(function: Callable[[], Any]) -> Any:
    """A plain function gets a thread. Coroutines share a loop, where one that blocks holds up only the others."""
    is_async = inspect.iscoroutinefunction(function)
    try:
        result = function() if is_async else await _in_own_thread(function)
        return await _loop().hop(_awaited(result)) if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise _exited(error) from error


async def call_within(seconds: float, setting: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It has this deadline in place of its episode's."""
    try:
        with clock_stopped():
            async with asyncio.timeout(seconds) as limit:
                return await call(functools.partial(function, *args, **kwargs))
    except TimeoutError:
        if not limit.expired():
            raise
        raise TooSlow(f"{name_of(function)} took over {seconds:g} s ({setting})") from None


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


async def _in_own_thread(function: Callable[[], Any]) -> Any:
    running: list[int] = []

    def run() -> Any:
        running.append(threading.get_ident())
        try:
            return function()
        except StopIteration as error:  # a future refuses to carry it, and would never be done
            raise RuntimeError("it raised StopIteration") from error
        finally:
            running.clear()

    try:
        return await in_thread(run)
    except asyncio.CancelledError:
        # A thread can't be killed, but one that spins in Python would take the interpreter from everyone for ever.
        with contextlib.suppress(IndexError):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(running[0]), ctypes.py_object(_Abandoned))
        raise
