"""Training answers and evaluations that no run wrote, in the form in which a run saves them."""

import asyncio
import functools
import json
import random

from realsys import Conversation
from realsys.chat.traits import SAMPLE_TOOL
from realsys.rollout.episode import distinct_images, to_plain
from realsys.runs.folder.saved_steps import SavedGroup, encode_lines, with_advantage
from support.chat import Scripted
from support.made_up_runs import byte_tokenizer, sample_line, step_line, write_lines, write_run

_tokenizer = functools.cache(byte_tokenizer)


def trained(text, reward=0.0, advantage=0.0, row=0, episode=0, source="train", **others):
    own = {"source": source, "episode": episode, "advantage": advantage, "metrics": {}}
    return sample_line(text, row=row, reward=reward, tokenizer=_tokenizer(), **own | others)


def failed_group(row, error, episodes=1, source="train"):
    return {"source": source, "epoch": 0, "row": row, "episodes": episodes, "error": error}


def evaluated(row, score, text=None, **others):
    """`score` is the reward, or the error of an episode that failed."""
    line = {"row": row, "prompt": [{"role": "user", "content": f"Question {row}?"}]}
    if isinstance(score, str):
        return line | {"reward": None, "error": score} | others
    text = f"worth {score}" if text is None else text
    return line | {"reward": score, "text": text, "stop_reason": "stop", "metrics": {}, "tokens": len(text)} | others


def write_answers(folder, rollouts=None, evaluations=None, failures=None, metrics=None, **settings):
    """Each of the first three maps steps to lines."""
    last = max([*(rollouts or {}), *(evaluations or {})])
    write_run(folder, metrics or [step_line(n) for n in range(1, last + 1)], rollouts=rollouts, **settings)
    for name, steps in (("eval", evaluations), ("failed_episodes", failures)):
        for step, lines in (steps or {}).items():
            write_lines(folder / name / f"step_{step}.jsonl", lines)
    return folder


def write_long_evaluations(folder, steps, questions):
    """An evaluation at each of `steps`, with answers of 800 characters, of which more and more are right."""
    draw = random.Random(0)
    for step in steps:
        scores = [float(draw.random() < 0.3 + 0.5 * step / steps[-1]) for _ in range(questions)]
        lines = [evaluated(row, score, "All work and no play. " * 36) for row, score in enumerate(scores)]
        write_lines(folder / "eval" / f"step_{step}.jsonl", lines)


def saved_lines(episodes, row=0, source="train"):
    """The lines that the trainer saves of a group."""
    images = distinct_images(episodes)
    group = SavedGroup([to_plain(each, images) for each in episodes], images)
    encoded = encode_lines({"source": source, "row": row, "epoch": 0}, group)
    return [json.loads(with_advantage(line, 0.0)) for lines in encoded for line in lines]


def chat_episode(tokenizer, replies, answer_with, system="Be brief.", question="What is 6 times 7?"):
    """A scripted model's `replies`, each but the last followed by the message `answer_with`."""

    async def run():
        chat = Conversation(Scripted(*replies, tokenizer=tokenizer, max_new_tokens=5000))
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
        for _ in replies:
            reply = await chat.reply(messages, [SAMPLE_TOOL] if answer_with["role"] == "tool" else [])
            messages = [*messages, reply.message, answer_with]
        return chat.episode(1.0)

    return asyncio.run(run())
