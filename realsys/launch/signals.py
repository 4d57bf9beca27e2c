"""One orderly stop for every signal that would otherwise end a process."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from realsys.launch.reaper import ENDING_SIGNALS

REPEAT_SECONDS = 0.5  # `timeout` and `uv run` deliver one Ctrl-C twice: to the process, and to its group


class Signalled(BaseException):
    """Like KeyboardInterrupt, this is not caught by `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(signal_name(number))
        self.number = number


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # most real-time signals have no name
        return f"signal {number}"


def unclaimed_signals() -> list[int]:
    """The terminating signals that are neither ignored, as under `nohup`, nor handled by the surrounding program."""
    return [
        number
        for number in ENDING_SIGNALS
        if (handler := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler)
        or isinstance(handler, StopHandler)
        # Take SIGTERM over anyway: Ray's handler, for one, exits without a checkpoint.
        or (number == signal.SIGTERM and callable(handler))
    ]


class StopHandler:
    """The first signal raises. Later ones are ignored so that shutdown can finish, except a second Ctrl-C."""

    def __init__(self) -> None:
        self._stopping_since = math.inf

    def __call__(self, number: int, frame: object) -> None:
        first = self._stopping_since == math.inf
        self.stopping()
        if number == signal.SIGINT and (first or time.monotonic() - self._stopping_since > REPEAT_SECONDS):
            raise KeyboardInterrupt
        if first:
            raise Signalled(number)

    def stopping(self) -> None:
        """Note that the process has begun to stop, for whatever reason."""
        self._stopping_since = min(self._stopping_since, time.monotonic())


@contextlib.contextmanager
def stop_on_signals() -> Iterator[StopHandler]:
    """Within the block, a signal raises Signalled in the main thread, or KeyboardInterrupt for SIGINT."""
    handler, before = StopHandler(), dict[int, Any]()
    try:
        if threading.current_thread() is threading.main_thread():
            for number in unclaimed_signals():
                before[number] = signal.signal(number, handler)
        yield handler
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
