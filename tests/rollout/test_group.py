"""What a workflow's episodes must have, and what the trainer is sent of them."""

import asyncio
import datetime
import math

import numpy as np
import pytest

from realsys.config import TrainerConfig
from realsys.rollout.episode import Episode, Sample, from_plain, to_plain
from realsys.rollout.group import run_group
from support.chat import Scripted


def group_of(per_token, reward=1.0, trainer=None, row=None):
    class Workflow:
        async def arun_episode(self, engine, data):
            sample = Sample([1], [2, 3, 4], [1, 0, 1], [-1] * 3, [0] * 3, "stop", "hi", per_token=per_token)
            return Episode([sample], reward)

    return asyncio.run(run_group(Workflow(), None, row or {}, [Scripted()], trainer=trainer))


def test_per_token_data_becomes_floats_and_masked_tokens_need_none():
    (episode,) = group_of({"a": np.arange(1, 4), "b": [1, None, 2]}).episodes
    assert episode.samples[0].per_token == {"a": [1.0, 0.0, 3.0], "b": [1.0, 0.0, 2.0]}


@pytest.mark.parametrize(
    "per_token", [{"a": [1, 2]}, {"a": [math.nan, 0, 0]}, {"a": 1}, {"a": "123"}, {1: [0] * 3}, [1]]
)
def test_wrong_per_token_data_fails_the_episode(per_token):
    assert (group := group_of(per_token)).failed and "per_token" in group.problems[0]


def test_an_episode_needs_a_reward_only_if_the_algorithm_does():
    assert group_of({}, None).failed and group_of({}, None, TrainerConfig(distill={})).failed
    group = group_of({}, None, distill := TrainerConfig(algorithm="distill"))
    assert [episode.reward for episode in group.episodes] == [None] and group.tokens(distill) == 4


def test_the_row_and_the_messages_are_sent_only_on_request():
    (episode,) = group_of({}, row={"day": datetime.date(2020, 1, 2), "image": b"1", "n": 1 << 70}).episodes
    plain, full = from_plain(to_plain(episode)), from_plain(to_plain(episode, extras=["row", "messages"]))
    assert (plain.row, plain.messages) == (None, None)
    assert full.row == {"day": "2020-01-02", "image": None, "n": 1 << 70}
    assert full.messages == [{"role": "assistant", "content": "hi"}]
