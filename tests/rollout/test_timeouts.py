"""Pausing a timeout. The loop's clock is set by hand, so nothing waits."""

import asyncio

import pytest

from realsys.errors import RealsysError
from realsys.rollout.deadline import clock_stopped, episode_timeout
from realsys.timeouts import PausableClock


def frozen_time():
    now = [0.0]
    asyncio.get_running_loop().time = lambda: now[0]
    return now


@pytest.mark.parametrize(("restarts", "deadline"), [(False, 106), (True, 110)])
def test_a_timeout_goes_on_or_restarts_when_the_last_pause_ends(restarts, deadline):
    async def main():
        now, clock = frozen_time(), PausableClock(restarts)
        async with clock.timeout(10) as limit:
            now[0] = 4
            for change in (+1, +1, -1):
                clock.on_wait(change)
            now[0] = 100
            assert limit.when() is None
            clock.on_wait(-1)
            assert limit.when() == deadline

    asyncio.run(main())


def test_an_episode_still_times_out_after_a_pause_in_another_thread():
    def pause():
        with clock_stopped():
            pass

    async def main():
        now = frozen_time()
        async with episode_timeout(10, "rollout.timeout"):
            await asyncio.to_thread(pause)
            now[0] = 11
            for _ in range(3):
                await asyncio.sleep(0)

    with pytest.raises(RealsysError, match="neither generated nor ended"):
        asyncio.run(main())
