"""Environments written with the real `openenv` package: on its own server, on loopback, and in this process."""

import contextlib
import socket
import sys
import threading
from typing import Literal

import fastmcp
import pytest
import uvicorn
from openenv.core import (
    Action,
    CallToolAction,
    CallToolObservation,
    EnvClient,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from openenv.core.client_types import StepResult

from realsys.environments.openenv import rows
from realsys.errors import ConfigError
from realsys.rollout.outages import is_service_error
from support.chat import Scripted, assert_exact, call, whole_text
from support.control import until
from support.environments import check, play

OPEN = set()


class Guess(Action):
    word: str


class Hint(Observation):
    text: str


class Guessing(Environment):
    state = State()

    def reset(self, seed=None):
        OPEN.add(self)
        self.secret = str(seed)
        return Hint(text="Guess.", metadata={"secret": "hidden"})

    def step(self, action: Guess):
        if action.word == "crash":
            raise RuntimeError("the game has a bug")
        right = action.word == self.secret
        return Hint(text="No.", reward=1 if right else -0.25, done=right)

    def close(self):
        OPEN.discard(self)


class GuessingAlone(Guessing):
    def reset(self, seed=None):
        assert not OPEN, "it has not declared SUPPORTS_CONCURRENT_SESSIONS"
        return super().reset(seed)


class GuessingClient(EnvClient[Guess, Hint, State]):
    def _step_payload(self, action):
        return {"word": action.word}

    def _parse_result(self, payload):
        return StepResult(Hint(**payload["observation"]), payload["reward"], payload["done"])

    def _parse_state(self, payload):
        return State(**payload)


class LosingItsConnection(GuessingClient):
    async def step(self, action):
        await self.disconnect()
        until(lambda: not OPEN)
        await super().reset(seed=1)
        return await super().step(action)


class Move(Action):
    """Walk."""

    way: Literal["left", "right"]
    steps: int = 1


class Place(Observation):
    at: int
    goal: int = 2


class Walking(Environment[Move, Place, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state, at = State(), 0

    async def reset_async(self, **kwargs):
        return Place(at=0)

    def reset(self):
        raise NotImplementedError

    def step(self, action):
        self.at += action.steps * (1 if action.way == "right" else -1)
        return Place(at=self.at, done=self.at == 2, reward=1 if self.at == 2 else None)


class Jumping(Walking):
    class Jump(Move):
        steps: int

    def step(self, action: Jump):
        return super().step(action)


class Adding(MCPEnvironment):
    state = State()

    def __init__(self):
        super().__init__(tools := fastmcp.FastMCP("adding"))

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds."""
            return a + b

    def reset(self, **kwargs):
        return Observation()

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action)
        observation.reward = float(getattr(observation, "result", None) is not None)
        return observation


@contextlib.contextmanager
def served(*classes):
    """With OpenEnv's default of one session at a time."""
    server = uvicorn.Server(uvicorn.Config(create_app(*classes), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def guessing():
    with served(Guessing, Guess, Hint) as url:
        yield url


@pytest.mark.parametrize(("name", "remote"), [("GuessingAlone", False), ("GuessingClient", True), (None, True)])
def test_a_reply_is_the_action_and_a_group_shares_a_server_of_one_session(name, remote, guessing):
    args = {"environment": name and f"{__name__}:{name}", "url": guessing if remote else None, "max_turns": 2}
    engines = Scripted("these", "<think>8?</think> 7"), Scripted("1", "2"), Scripted("crash")
    won, lost, crashed = play("openenv", rows(8)[7], *engines, **args)
    assert_exact(engines[0], won)
    assert whole_text(engines[0], *won.samples).startswith("<user>Guess.<end>\n<assistant>these<end>\n<user>No.<end>")
    assert [(each.reward, each.metrics["done"], each.samples[0].stop_reason) for each in (won, lost)] == [
        (0.75, 1, "stop"),
        (-0.5, 0, "length"),
    ]
    assert "the game has a bug" in crashed and not check("openenv", **args)
    until(lambda: not OPEN)


@pytest.mark.parametrize("remote", [False, True])
def test_an_action_of_several_fields_is_a_tool_and_a_wrong_one_is_told(remote):
    moves = call("act", way="up", steps=1), call("act", way="right", steps=2) + call("act", way="left", steps=9)
    with served(Jumping, Jumping.Jump, Place) if remote else contextlib.nullcontext() as url:
        args = {"url": url} if remote else {"environment": f"{__name__}:Jumping"}
        won, idle = play("openenv", {"prompt": "Go: "}, engine := Scripted(*moves), Scripted("No."), **args)
        assert check("openenv", **args)
    assert_exact(engine, won)
    assert (won.reward, won.metrics["invalid_actions"], idle.reward) == (1, 1, 0)
    text = whole_text(engine, *won.samples)
    assert 'Go: {"at": 0, "goal": 2}' in text and "Error: way: " in text and "metadata" not in text


@pytest.mark.parametrize("client", ["", "openenv.core:GenericEnvClient", "openenv.core:MCPToolClient"])
def test_mcp_tools_are_the_models_tools(client):
    with served(Adding, CallToolAction, CallToolObservation) if client else contextlib.nullcontext() as url:
        engines = [Scripted(call("add", a=40), call("add", a=40, b=3), "Done.") for _ in range(2)]
        for episode in play(
            "openenv", {"prompt": "Add."}, *engines, url=url, environment=client or f"{__name__}:Adding"
        ):
            wrong, right = (each["content"] for each in episode.messages if each["role"] == "tool")
            assert wrong.startswith("Error: ") and right == [{"type": "text", "text": "43"}]
            assert (len(episode.samples), episode.reward) == (1, 1)


def test_a_lost_connection_and_a_server_that_stays_full_are_outages(guessing):
    client = f"{__name__}:LosingItsConnection"
    (lost,) = play("openenv", {"seed": 7}, Scripted("1"), url=guessing, environment=client)
    until(lambda: not OPEN)
    with GuessingClient(guessing) as other:
        other.reset()
        (waited,) = play("openenv", {"seed": 7}, Scripted("7"), url=guessing, timeout=0.5)
    assert "lost in mid-episode" in lost and is_service_error(lost) and is_service_error(waited)


def test_bad_input_is_refused_before_the_run(monkeypatch):
    with socket.socket() as unused, pytest.raises(ConfigError, match="no OpenEnv server answers"):
        unused.bind(("127.0.0.1", 0))
        check("openenv", url=f"http://127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(ConfigError, match="EnvClient with url"):
        check("openenv", environment=f"{__name__}:GuessingClient")
    monkeypatch.setitem(sys.modules, "openenv.core", None)
    with pytest.raises(ConfigError, match=r"workflow: install realsys with its \[openenv\] extra"):
        check("openenv", environment=f"{__name__}:Guessing")
