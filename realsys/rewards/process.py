"""The parent's handle on a reward process."""

import asyncio
import itertools
import signal
import socket
from typing import Any

from realsys.data.serialization import frame, receive, receive_blocking
from realsys.errors import ConfigError
from realsys.launch.local import spawn_module
from realsys.models.named import NamedModels
from realsys.rewards.model_calls import answer_model_calls
from realsys.timeouts import PausableClock

IMPORT_SECONDS = 600.0
_MODULE = "realsys.rewards.child"
_TOO_SLOW = {"error": f"importing it took over {IMPORT_SECONDS:g} s"}

RewardSpecs = list[dict[str, Any]]  # the arguments of `load_reward`, for each reward
# For each reward: the columns that it "needs", whether it is "async", and if it takes "environments" and "models".
RewardInfo = list[dict[str, Any]]


def inspect_rewards(settings: RewardSpecs) -> RewardInfo:
    """Import the rewards, in a process that ends at once."""
    process, channel = spawn_module(_MODULE)
    try:
        with channel:
            channel.settimeout(IMPORT_SECONDS)
            channel.sendall(frame({"rewards": settings}))
            return _reward_info(receive_blocking(channel))
    except TimeoutError:
        return _reward_info(_TOO_SLOW)
    finally:
        process.kill()


class RewardProcess:
    def __init__(self, settings: RewardSpecs, models: NamedModels) -> None:
        self.clock = PausableClock()  # stands still while any of the process's rewards waits for a named model
        for_models, theirs = socket.socketpair()
        with theirs:
            given = {"rewards": settings, "models": list(models), "descriptor": theirs.fileno()}
            self._process, self._channel = spawn_module(_MODULE, pass_fds=[theirs.fileno()] if models else [])
        self._model_calls = asyncio.create_task(answer_model_calls(for_models, models, self.clock.on_wait))
        self._model_calls.add_done_callback(lambda _: for_models.close())
        self._writer: asyncio.StreamWriter | None = None
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count()
        self._handshake: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._listener = asyncio.create_task(self._listen(given))
        self.code: int | None = None  # the exit code, set by `end`

    @property
    def alive(self) -> bool:
        return self.code is None and not self._process.exited.done()

    async def ready(self) -> RewardInfo:
        return _reward_info(await asyncio.shield(self._handshake))

    async def ask(self, rewards: list[int], group: bytes, seconds: float | None = None) -> dict[str, Any] | None:
        """Score a group. Returns None if the process ends first.

        With `seconds`, the process enforces that timeout itself, and may score other groups meanwhile.
        """
        if self.code is not None or not self._writer:
            return None
        number = next(self._ids)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._writer.write(frame({"id": number, "rewards": rewards, "group": group, "seconds": seconds}))
        try:
            return await reply
        finally:
            del self._waiting[number]

    def dump_stack(self) -> None:
        if self._waiting:
            self._process.send(signal.SIGUSR1)

    def end(self) -> None:
        if self.code is None:
            self.code = self._process.kill()
            self._listener.cancel()
            self._model_calls.cancel()
            if self._writer:
                self._writer.transport.abort()
            self._listener.add_done_callback(lambda _: self._channel.close())  # it may never have had a writer
            for future in (self._handshake, *self._waiting.values()):
                if not future.done():
                    future.set_result(None)

    async def _listen(self, given: dict[str, Any]) -> None:
        try:
            reader, self._writer = await asyncio.open_connection(sock=self._channel)
            self._writer.write(frame(given))
            handshake = await asyncio.wait_for(receive(reader), IMPORT_SECONDS)
            if self._handshake.done():  # `end` came first, and `wait_for` may swallow its cancellation
                return
            self._handshake.set_result(handshake)
            while reply := await receive(reader):
                if (future := self._waiting.get(reply["id"])) and not future.done():
                    future.set_result(reply)
        except TimeoutError:
            self._handshake.set_result(_TOO_SLOW)
        finally:
            self.end()


def _reward_info(handshake: dict[str, Any] | None) -> RewardInfo:
    if not handshake or "error" in handshake:
        raise ConfigError(f"reward: {handshake['error'] if handshake else 'its process ended while importing it'}")
    return handshake["rewards"]
