import asyncio
import sqlite3
import threading
import time

import pytest

from realsys.errors import ConfigError
from realsys.rollout.user_code import TooSlow
from realsys.rollout.workflows.multi_turn import MultiTurn
from support.chat import Scripted, assert_exact, call, whole_text
from support.control import until

closed, spinning = [], []


def divide(a: int, b: int) -> float:
    """Divide.

    Args:
        a: Above.
        b: Below.
    """
    return a / b


def spin() -> None:
    """Never ends."""
    spinning.append(threading.current_thread())
    while True:
        time.sleep(0.001)


async def leave() -> None:
    """Exits."""
    raise SystemExit(3)


def bare(a):
    return a


class Guessing:
    async def reset(self, secret):
        self.secret = secret
        return " Guess."

    def step(self, text):
        return "higher", -0.25 if int(text) < self.secret else 1, int(text) == self.secret

    def close(self):
        closed.append(self.secret)


class Counter:
    def reset(self, **row):
        self.count, self.database = 0, sqlite3.connect(":memory:")  # which only this thread may use

    def bump(self) -> int:
        """Count one up."""
        (self.count,) = self.database.execute("select ? + 1", [self.count]).fetchone()
        return self.count

    def get_reward(self):
        return self.count


def play(engine, row=None, tools=(), environment=None, **args):
    tools, environment = [f"{__name__}:{name}" for name in tools], environment and f"{__name__}:{environment}"
    workflow = MultiTurn(tools=tools, environment=environment, **args)
    return asyncio.run(workflow.arun_episode(engine, row or {"prompt": "go"}))


def test_tools_answer_and_their_output_is_masked():
    engine = Scripted(call("divide", a=84, b=2) + call("divide", a=1, b=0), call("leave"), "42")
    episode = play(engine, tools=["divide", "leave"])
    assert_exact(engine, episode)
    told = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert told == ["42.0", "ZeroDivisionError: division by zero", "RuntimeError: it called exit(3)"]
    (sample,) = episode.samples
    assert all(text in whole_text(engine, sample) for text in [*told, "Below."])
    assert (episode.reward, sample.stop_reason) == (None, "stop")
    counts = {"call_frequency": 3, "failure_frequency": 2 / 3, "malformed_calls": 0, "unknown_calls": 0}
    assert episode.metrics == {"turns": 3} | {f"tools/{name}": value for name, value in counts.items()}


def test_a_tools_error_can_fail_the_episode_instead():
    with pytest.raises(ZeroDivisionError):
        play(Scripted(call("divide", a=1, b=0)), tools=["divide"], tool_errors="fail")


def test_a_tool_has_a_deadline_and_its_thread_ends():
    with pytest.raises(TooSlow, match=r"spin took over 0\.2 s"):
        play(Scripted(call("spin")), tools=["spin"], timeout=0.2)
    episode = play(Scripted(call("spin"), "sorry"), tools=["spin"], timeout=0.2, tool_timeouts="tell")
    assert "took over" in episode.messages[1]["content"]
    until(lambda: spinning and not any(thread.is_alive() for thread in spinning))


def test_the_last_turn_cuts_the_episode_off():
    engine = Scripted(call("bump"), call("bump"))
    episode = play(engine, environment="Counter", max_turns=2)
    assert_exact(engine, episode)
    assert (episode.reward, episode.samples[-1].stop_reason) == (1, "length")


def test_an_environment_is_reset_stepped_scored_and_closed():
    engine = Scripted("1", "2", "7")
    episode = play(engine, {"prompt": "Play.", "secret": 7}, environment="Guessing")
    assert_exact(engine, episode)
    assert whole_text(engine, episode.samples[0]).startswith("<user>Play. Guess.<end>\n<assistant>1<end>\n<user>higher")
    assert (episode.reward, episode.samples[0].stop_reason) == (0.5, "stop")
    with pytest.raises(ValueError, match="invalid literal"):
        play(Scripted("no"), {"secret": 8}, environment="Guessing")
    assert closed == [7, 8]


def test_an_episode_that_fills_the_context_is_scored():
    episode = play(Scripted("1", "2", context=45), {"secret": 7}, environment="Guessing")
    assert (episode.reward, episode.samples[0].stop_reason) == (-0.25, "length")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "give tools, an environment or both"),
        ({"tools": ["bare"]}, "bare needs type hints"),
        ({"tools": ["divid"]}, "did you mean 'divide'"),
        ({"tools": ["divide", "divide"]}, "same name"),
        ({"tools": ["divide"], "max_turn": 1}, "did you mean 'max_turns'"),
    ],
)
def test_bad_workflow_settings_give_clear_errors(args, message):
    with pytest.raises(ConfigError, match=message):
        play(Scripted(), **args)
