from realsys.config import RunConfig
from realsys.runs.watchdog import Watchdog


def watchdog(**settings):
    return Watchdog(RunConfig(model="m", data={"train": "t"}, reward="r:f", **settings), 0)


def test_a_long_step_that_advances_is_no_stall():
    dog = watchdog()
    for now in range(100, 100_000, 100):
        assert dog.verdict(now) is None
        dog.advance(now)


def test_the_watchdog_warns_once_and_ends_only_after_the_other_timeouts():
    dog = watchdog(rollout={"reward_timeout": 2000})
    assert [dog.verdict(now) for now in (119, 120, 2100, 3000)] == [None, "warn", None, "end"]


def test_a_run_whose_steps_are_usually_quiet_gets_longer():
    dog = watchdog()
    for now in (200, 400, 600):
        dog.advance(now, new_step=True)
    assert [dog.verdict(600 + quiet) for quiet in (500, 600, 1900, 2000)] == [None, "warn", None, "end"]
