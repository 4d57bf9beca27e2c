"""The real dispatcher on a simulated clock, on which a training step takes 1."""

import heapq
import random
import statistics

import pytest

from realsys.dispatch.gate import Limits
from support.dispatch import make_dispatcher, report, update

BATCH, STEPS = 4, 200


def simulate(latency, max_staleness, max_concurrent=None):
    """Each step's start and the mean age of its groups. `latency(step)` is how long a group started then takes."""
    dispatcher = make_dispatcher(Limits(BATCH, max_staleness, max_concurrent))
    events, versions, starts, ages, now, training = [], {}, [], [], 0.0, False
    while len(starts) < STEPS:
        if not training and (batch := dispatcher.take(dispatcher.step + 1)):
            of_groups = [batch["step"] - 1 - versions[group["id"]] for group in batch["groups"]]
            assert max(of_groups) <= max_staleness
            starts.append(now)
            ages.append(statistics.fmean(of_groups))
            heapq.heappush(events, (now + 1, "trained", batch["step"]))
            training = True
        for lease in dispatcher.lease():
            versions[lease.id] = lease.version
            heapq.heappush(events, (now + latency(dispatcher.step), "finished", lease.id))
        now, kind, subject = heapq.heappop(events)
        if kind == "finished":
            dispatcher.hand_in(subject, report())
        elif kind == "trained":
            training = False
            heapq.heappush(events, (now + 0.1, "updated", subject))
        else:
            update(dispatcher.server_pool, subject)
    return starts, ages


def test_a_trainer_that_never_waits_gets_fresh_samples_whatever_the_bound():
    assert simulate(lambda step: 0.5, 8) == simulate(lambda step: 0.5, 2)


def test_max_concurrent_makes_a_run_use_the_whole_bound():
    assert simulate(lambda step: 0.5, 8, max_concurrent=9 * BATCH)[1][-1] == 8


@pytest.mark.parametrize("seed", range(12))
def test_slow_episodes_are_trained_nearly_as_fast_as_with_the_whole_bound(seed):
    rng = random.Random(seed)
    median, spread, bound = rng.uniform(0.5, 12), rng.choice([0, 0.3, 1]), rng.choice([4, 8, 16])

    def seconds(max_concurrent):
        draws = random.Random(seed)
        return simulate(lambda step: median * draws.lognormvariate(0, spread), bound, max_concurrent)[0][-1]

    assert seconds(None) < 1.08 * seconds((bound + 1) * BATCH)


def test_samples_become_fresh_again_once_generation_is_quick():
    _, ages = simulate(lambda step: 7 if step < 50 else 0.5, 8)
    assert max(ages[:50]) == 8 and ages[-1] == 2
