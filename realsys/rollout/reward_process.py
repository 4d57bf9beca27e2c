"""The process in which users' rewards run: `python -m realsys.rollout.reward_process FD SPEC...`.

It speaks JSON lines on a socket, so that a reward may print. Rewards run in the main thread, where signals work.
"""

import asyncio
import contextlib
import faulthandler
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from realsys.errors import ConfigError
from realsys.launch.local import python_path
from realsys.loading import load_object

GIVEN = ("prompts", "completions", "completion_ids", "stop_reason")  # besides the row's columns


def spawn(specs: list[str]) -> "tuple[subprocess.Popen[bytes], socket.socket]":
    """Its first line has the columns that each reward needs, or an error. Then it answers a line with a line."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *specs],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "PYTHONPATH": os.pathsep.join([python_path(), os.getcwd()])},
            process_group=0,
        )
    return process, ours


def kill(process: "subprocess.Popen[bytes]") -> int:
    """End the process and whatever its rewards started. Returns its exit code."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def read_greeting(line: bytes) -> dict[str, str]:
    """The columns that the rewards require, each with a reward that does."""
    greeting: dict[str, Any] = json.loads(line) if line else {"error": "reward: its process ended while importing it"}
    if "error" in greeting:
        raise ConfigError(greeting["error"])
    return greeting["needed"]


class _Reward:
    def __init__(self, spec: str) -> None:
        self.name = spec.rpartition(":")[2]
        self._function: Callable[..., Any] = load_object(spec)
        if not callable(self._function):
            raise ConfigError(f"{spec} is not a function")
        parameters = inspect.signature(self._function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._takes = {each.name for each in named}
        self.needed = [each.name for each in named if each.default is each.empty and each.name not in GIVEN]

    async def finish(self, result: Any) -> Any:
        return await result

    def score(self, arguments: dict[str, list[Any]], runner: asyncio.Runner) -> list[float | str | None]:
        """For each completion a number, None, or as text what went wrong."""
        count = len(arguments["completions"])
        try:
            result = self._function(**{k: v for k, v in arguments.items() if self._takes_all or k in self._takes})
            if inspect.isawaitable(result):
                result = runner.run(self.finish(result))
            listed = hasattr(result, "__iter__") and not isinstance(result, str | bytes | Mapping)
            values = list(result) if listed else None
        except Exception as error:
            return [f"the reward {self.name} raised:\n{_trace(error)}"] * count
        if values is None or len(values) != count:
            found = f"{result!r:.80}" if values is None else f"{len(values)} values"
            return [f"the reward {self.name} returned {found}, not a list with a value for each of {count}"] * count
        return [self._number(value) for value in values]

    def _number(self, value: Any) -> float | str | None:
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if not isinstance(value, str | bytes) and abs(number := float(value)) < 1e30:
                return number
        return None if value is None else f"the reward {self.name} gave {value!r:.80}, which is not a finite number"


def _trace(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    package = os.path.dirname(os.path.dirname(__file__))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith((package, "<frozen"))]
    return "".join(report.format()).rstrip()


def _serve(channel: socket.socket, specs: list[str]) -> None:
    def send(message: object) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    rewards = []
    for spec in specs:
        try:
            rewards.append(_Reward(spec))
        except ConfigError as error:
            return send({"error": f"reward: {error}"})
        except BaseException as error:
            return send({"error": f"reward: {spec} can't be imported:\n{_trace(error)}"})
    send({"needed": {column: f"the reward {reward.name}" for reward in rewards for column in reward.needed}})
    with asyncio.Runner() as runner:
        for line in channel.makefile("rb"):
            # Parsed for each, so that one reward can't change what the next is given.
            send([reward.score(json.loads(line), runner) for reward in rewards])


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
