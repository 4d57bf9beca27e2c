"""Workload L: two turns of log-normal lengths, with a tool's log-normal wait between them."""

import asyncio
import collections
import math
import os
import random

import realsys

MAX_NEW_TOKENS, MAX_WAIT = 256, 20


def plan(row: int, sample: int) -> tuple[int, float, int, float]:
    """The first turn's tokens, the seconds of the wait, the second turn's tokens, and the reward."""
    rng = random.Random(f"{row}/{sample}")
    first, second = (min(MAX_NEW_TOKENS, max(1, round(rng.lognormvariate(math.log(24), 1)))) for _ in range(2))
    return first, min(MAX_WAIT, rng.lognormvariate(0, 1)), second, rng.random()


class LongTail:
    def __init__(self, tally: str) -> None:
        self._tally, self._begun = os.environ[tally], collections.Counter()

    async def arun_episode(self, engine, data):
        first, wait, second, reward = plan(data["number"], self._begun[data["number"]])
        self._begun[data["number"]] += 1
        chat, messages = realsys.Conversation(engine), engine.messages(data)
        messages.append(await self._turn(engine, chat, messages, first))
        await asyncio.sleep(wait)
        await self._turn(engine, chat, [*messages, {"role": "user", "content": "Go on."}], second)
        return chat.episode(reward=reward)

    async def _turn(self, engine, chat, messages, tokens):
        reply = await chat.reply(messages, gconfig=engine.gconfig.model_copy(update={"max_new_tokens": tokens}))
        with open(self._tally, "a") as file:
            file.write(f"{len(reply.response.output_tokens)}\n")
        return reply.message
