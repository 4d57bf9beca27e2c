import asyncio
import random

import pytest

import realsys
from support.chat import Scripted, assert_exact, whole_text
from support.serving import Served, agree, byte_model, byte_tokenizer


def user(text):
    return {"role": "user", "content": text}


async def chat(engine, *questions, **options):
    conversation, messages = realsys.Conversation(engine), []
    for question in questions:
        messages.append(user(question))
        messages.append((await conversation.reply(messages, **options)).message)
    return conversation.episode(1)


def test_three_turns_keep_the_sampled_ids_under_a_template_that_rewrites_them():
    engine = Scripted("<think>these</think>the", "<think>so</think>42", "yes")
    episode = asyncio.run(chat(engine, "a", "b", "c"))
    (sample,) = episode.samples
    assert_exact(engine, episode)
    text = "<user>a<end>\n<assistant><think>these</think>the<end>\n<user>b<end>\n<assistant><think>so</think>42<end>\n"
    assert whole_text(engine, sample) == text + "<user>c<end>\n<assistant>yes<end>"
    assert engine.tokenizer.encode(whole_text(engine, sample)) != sample.prompt_ids + sample.output_ids
    assert [message["content"][-3:] for message in episode.messages] == ["the", "b", ">42", "c", "yes"]


def test_an_unfinished_turn_gets_the_templates_end_token():
    engine = Scripted("too long", "x;", "y", max_new_tokens=3, stop=";")
    episode = asyncio.run(chat(engine, "a", "b", "c"))
    assert_exact(engine, episode)
    assert whole_text(engine, episode.samples[0]).count("<end>\n") == 5
    assert [message["content"] for message in episode.messages[::2]] == ["too", "x;", "y"]


def test_a_full_context_ends_the_episode_as_length():
    engine = Scripted("one", "two", context=40)
    (sample,) = (episode := asyncio.run(chat(engine, "a", "b" * 30))).samples
    assert_exact(engine, episode)
    assert (sample.stop_reason, sample.text) == ("length", "one")


@pytest.mark.parametrize("seed", range(10))
def test_any_tree_of_calls_trains_each_token_once(seed):
    rng = random.Random(seed)
    engine = Scripted(*(rng.choice(["the", " the ", "yes", "</think>no"]) for _ in range(18)))
    conversation, histories = realsys.Conversation(engine), [[]]

    async def ask(history):
        if history and rng.random() < 0.2:
            history = [user("summary"), *history[1:]]
        history = [*history, user(rng.choice("ab"))]
        histories.append([*history, (await conversation.reply(history)).message])

    async def agent():
        for _ in range(6):
            await asyncio.gather(*(ask(rng.choice(histories[-4:])) for _ in range(3)))

    asyncio.run(agent())
    assert_exact(engine, conversation.episode())
    assert 1 < len(conversation.episode().samples) < 18


def test_the_library_runs_the_same_workflow_on_a_real_server():
    class Twice:
        async def arun_episode(self, engine, data):
            return await chat(engine, engine.messages(data)[0]["content"], "again")

    model, tokenizer = byte_model(), byte_tokenizer()
    with Served(byte_model(), tokenizer) as server, realsys.make_client("builtin", server.url) as client:
        with realsys.RolloutEngine(client, 1, gconfig={"max_new_tokens": 5}, tokenizer=tokenizer) as engine:
            batch = engine.rollout_batch([{"prompt": "hi"}], Twice())
        with realsys.RolloutEngine(client, 1) as engine, pytest.raises(realsys.RealsysError, match="tokenizer="):
            engine.rollout_batch([{"prompt": "hi"}], Twice())
    ids, places = batch["input_ids"][0].tolist(), batch["loss_mask"][0].nonzero().flatten().tolist()
    assert "user again assistant" in tokenizer.decode(ids)
    assert all(agree([batch["logprobs"][0, at].item()], model, ids[:at], [ids[at]]) for at in places)
