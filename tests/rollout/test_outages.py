"""The guard against outages, on an event loop whose clock jumps over every sleep."""

import asyncio
import functools
import random
import types

import pytest

from realsys import Episode
from realsys.dispatch.failures import MAX_ATTEMPTS
from realsys.rollout import outages
from realsys.rollout.group import Group
from realsys.rollout.outages import Outage, OutageGuard, is_service_error


class JumpingLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def __init__(self):
        super().__init__()
        self._selector.select = self._jump

    def _jump(self, timeout):
        assert timeout is not None, "nothing will ever happen"
        self.now += timeout
        return []

    def time(self):
        return self.now


def play(monkeypatch, problem_of, rows, width, rng):
    """Run the rows, `width` at a time. Returns those given up, the calls that were made, and the seconds taken."""
    loop, calls, given_up = JumpingLoop(), [], set()
    monkeypatch.setattr(outages, "time", types.SimpleNamespace(monotonic=loop.time))
    guard, waiting = OutageGuard(600, "outage_timeout", lambda text: None), iter(range(rows))

    async def attempt(row):
        await asyncio.sleep(rng.uniform(0.1, 1))
        calls.append(row)
        problem = problem_of(row, loop.now)
        return Group([], [problem]) if problem else Group([Episode([], 1.0)], [])

    async def work():
        for row in waiting:
            once = functools.partial(attempt, row)
            for attempts in range(MAX_ATTEMPTS):
                if not (await guard.run("kind", once, once, attempts)).failed:
                    break
            else:
                given_up.add(row)

    async def everything():
        await asyncio.gather(*(work() for _ in range(width)))

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(everything())
    return given_up, calls, loop.now


@pytest.mark.parametrize("seed", range(100))
def test_only_bad_rows_are_given_up_whatever_the_outage(monkeypatch, seed):
    rng = random.Random(seed)
    bad, width = {*rng.sample(range(8, 200), 5), 199}, rng.choice([1, 4, 16])
    start, seconds = rng.uniform(2.5, 6), rng.choice([1, 60, 500])
    # An error of any type when all rows call the service; one that names a service when only some do.
    every, error = rng.choice([(1, "RuntimeError: no judge"), (2, "ConnectionRefusedError: [Errno 111]")])

    def problem_of(row, now):
        if start < now < start + seconds and row % every == 0:
            return error
        return "KeyError: 'answer'" if row in bad else None

    given_up, calls, took = play(monkeypatch, problem_of, 200, width, rng)
    assert given_up == bad
    assert len(calls) < 450, "the service is not left in peace"
    assert took < seconds + 60 + 200 / width


def test_no_outage_is_assumed_before_any_row_has_worked(monkeypatch):
    given_up, _, took = play(monkeypatch, lambda row, now: "ConnectionError: no", 4, 4, random.Random(0))
    assert len(given_up) == 4 and took < 5


def test_a_service_that_stays_down_is_named(monkeypatch):
    with pytest.raises(Outage, match=r"(?s)for 60\d s \(outage_timeout\).*no judge"):
        play(monkeypatch, lambda row, now: now > 3 and "RuntimeError: no judge", 100, 1, random.Random(0))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ConnectionRefusedError: [Errno 111] Connection refused", True),
        ("requests.exceptions.ConnectionError: HTTPConnectionPool(host='judge')", True),
        ("requests.exceptions.HTTPError: 503 Server Error: Service Unavailable for url", True),
        ("urllib.error.HTTPError: HTTP Error 502: Bad Gateway", True),
        ("httpx.HTTPStatusError: Client error '429 Too Many Requests' for url", True),
        ("openai.APIConnectionError: Connection error.", True),
        ("urllib.error.HTTPError: HTTP Error 404: Not Found", False),
        ("ValueError: ConnectionError is no number", False),
        ("    except ConnectionError:", False),
    ],
)
def test_errors_that_name_a_service(line, expected):
    assert is_service_error(f"Traceback (most recent call last):\n{line}") == expected
