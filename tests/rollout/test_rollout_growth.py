import asyncio
import gc
import tracemalloc

import pytest

from realsys import Conversation, Episode, LLMResponse, Sample, Sampling
from realsys.dispatch.gate import Limits
from realsys.rollout.buffer import RolloutBuffer
from realsys.rollout.group import Group
from realsys.rollout.shaping import shaped_spans
from support.chat import Scripted, assert_exact
from support.work import lines_run


async def chat(engine, turns):
    conversation, messages = Conversation(engine), []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"{turn:3} {'q' * 100}\n"})
        messages.append((await conversation.reply(messages)).message)
    return conversation


@pytest.mark.slow
def test_a_conversation_keeps_each_message_once():
    def kept(turns):
        engine = Scripted(*["yes"] * turns)
        tracemalloc.start()
        try:
            conversation = asyncio.run(chat(engine, turns))
            assert len(conversation.episode().samples) == 1
            del engine.requests[:], engine.responses[:]
            gc.collect()
            both = tracemalloc.get_traced_memory()[0]
            del conversation
            gc.collect()
            return both - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert 0 < kept(30) - kept(20) < 1.25 * (kept(12) - kept(2))


def test_thirty_turns_encode_each_character_once(monkeypatch):
    engine, encoded = Scripted(*["yes"] * 30), []
    encode = engine.tokenizer.encode
    monkeypatch.setattr(engine.tokenizer, "encode", lambda text, **how: encoded.append(text) or encode(text, **how))
    assert_exact(engine, asyncio.run(chat(engine, 30)).episode())
    assert "".join(encoded).count("q") == 30 * 100


def test_answers_that_repeat_themselves_are_found_again_in_linear_work():
    def work(length):
        """Under top-p, a token of a loop is the only one kept, so each has the log-probability 0."""
        answers = [(Sampling(top_p=0.9), LLMResponse([], [token] * length, [0.0] * length)) for token in (5, 6)]
        arguments = [5] * length + [6] * length, [0.0] * 2 * length, [1] * 2 * length, answers
        assert [(span["start"], span["length"]) for span in shaped_spans(*arguments)] == [(0, length), (length, length)]
        return lines_run(list, shaped_spans(*arguments))

    assert work(1000) <= 10 * work(100)


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_waiting_for_a_batch_costs_the_same_for_each_group(max_staleness):
    def fill(buffer):
        group = Group([Episode([Sample([1], [1], [1], [0.0], [0], "stop")], 1.0)], [])
        for entry in reversed(buffer.admit()):
            buffer.hand_in(entry, group)
            if batch := buffer.take(buffer.limits.batch_size, bool):
                assert len(batch) == buffer.limits.batch_size
                return
        raise AssertionError("no batch was taken")

    def work(size):
        buffer = RolloutBuffer(Limits(size, max_staleness))
        for row in range(buffer.limits.horizon):
            buffer.add(row, None)
        return lines_run(fill, buffer)

    assert work(510) < 10.5 * work(51)
