"""The process in which users' rewards run: `python -m realsys.rewards.child FD`.

It talks over socket FD, so that a reward may print. It receives the rewards' settings, and replies with the columns
that each needs and whether it is async. It then scores one group at a time, or many at once if requests have `seconds`.
Calls to named models go over a second socket.
"""

import asyncio
import contextlib
import faulthandler
import inspect
import os
import signal
import socket
import sys
from typing import Any

from realsys.data.serialization import frame, receive, receive_blocking
from realsys.errors import ConfigError
from realsys.launch.local import parent_channel
from realsys.models.named import NO_MODELS, NamedModels
from realsys.rewards.adapters import RewardAdapter, RewardCall, RewardInput
from realsys.rewards.loader import load_reward
from realsys.rewards.model_calls import ModelCallSender
from realsys.rewards.outcome import RewardOutcome, users_trace

_TICKS = 100


class RewardScoring:
    """One request. Sync rewards run in the constructor, so that they have the main thread and may use signals."""

    def __init__(self, rewards: list[RewardAdapter], request: dict[str, Any], models: NamedModels) -> None:
        self._id, self._begun = request["id"], []
        for reward in (rewards[index] for index in request["rewards"]):
            # A fresh copy, so that one reward can't change the next one's input.
            task = RewardInput.unpacked(request["group"], models)
            self._begun.append((reward, task, [_attempt(call) for call in reward.calls(task)]))

    async def reply(self) -> dict[str, Any]:
        return {"id": self._id, "outcomes": await asyncio.gather(*(_finish(*each) for each in self._begun))}


def _attempt(call: RewardCall) -> Any:
    try:
        result = call()
        return list(result) if inspect.isgenerator(result) else result
    except Exception as error:
        return error


async def _finish(reward: RewardAdapter, task: RewardInput, results: list[Any]) -> list[dict[str, Any]]:
    async def settled(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    results = await asyncio.gather(*map(settled, results), return_exceptions=True)
    try:
        outcomes = reward.outcomes(task, results)
    except Exception as error:  # raised while reading the reward's return value
        outcomes = [RewardOutcome.of(reward.name, error)] * len(task.answers)
    return [vars(outcome) for outcome in outcomes]


async def _serve_many(
    channel: socket.socket, rewards: list[RewardAdapter], request: dict[str, Any] | None, models: NamedModels
) -> None:
    async def answer(request: dict[str, Any]) -> None:
        waits: list[int] = []  # +1 as a call to a named model begins, and -1 as it ends
        scoring = asyncio.create_task(RewardScoring(rewards, request, models.reporting_to(waits.append)).reply())
        # Not a PausableClock: with ticks, another group that blocks the loop costs this one at most one tick.
        ticks = 0
        while ticks < _TICKS:
            if (await asyncio.wait([scoring], timeout=request["seconds"] / _TICKS))[0]:
                return writer.write(frame(scoring.result()))
            ticks += 0 if sum(waits) else 1
        scoring.cancel()
        writer.write(frame({"id": request["id"], "outcomes": None}))

    reader, writer = await asyncio.open_connection(sock=channel)
    running = set()
    while request:
        running.add(task := asyncio.create_task(answer(request)))
        task.add_done_callback(running.discard)
        request = await receive(reader)


def load_rewards(settings: list[dict[str, Any]]) -> list[RewardAdapter]:
    rewards = []
    for each in settings:
        try:
            rewards.append(load_reward(**each))
        except ConfigError:
            raise
        except BaseException as error:
            raise ConfigError(f"{each['path']} can't be imported:\n{users_trace(error)}") from None
    return rewards


def describe_rewards(rewards: list[RewardAdapter]) -> list[dict[str, Any]]:
    return [
        {"needs": x.needs(), "async": x.is_async, "environments": x.takes_environments, "models": x.takes("models")}
        for x in rewards
    ]


def _serve(channel: socket.socket) -> None:
    given, models = receive_blocking(channel) or {"rewards": []}, NO_MODELS
    if given.get("models"):
        models = NamedModels(given["models"], ModelCallSender(given["descriptor"]).submit)
    try:
        rewards = load_rewards(given["rewards"])
    except ConfigError as error:
        return channel.sendall(frame({"error": str(error)}))
    channel.sendall(frame({"rewards": describe_rewards(rewards)}))
    with asyncio.Runner() as runner:
        while request := receive_blocking(channel):
            if request["seconds"]:
                return runner.run(_serve_many(channel, rewards, request, models))
            channel.sendall(frame(runner.run(RewardScoring(rewards, request, models).reply())))


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    with contextlib.suppress(FileNotFoundError):  # the working directory may have been deleted
        sys.path.append(os.getcwd())  # a reward may import from there
    with contextlib.suppress(ConnectionError), parent_channel() as ours:
        _serve(ours)
