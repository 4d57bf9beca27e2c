"""A model that says what the test wants, in ids that its tokenizer would not choose."""

import asyncio
import copy
import functools
import importlib.util
import json
import random
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from realsys import LLMResponse, Sampling
from realsys.config import DataConfig
from realsys.data.prompts import Prompts
from realsys.rollout.episode import WorkflowContext, WorkflowEngine

# As Qwen3's does, it drops the thoughts of earlier turns.
REWRITING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
END = 0


def merging_tokenizer():
    merges = [("t", "h"), ("th", "e"), ("e", "s"), ("4", "2")]
    words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=REWRITING)


@functools.cache
def trl_templates():
    """The chat templates that TRL ships, by name. Importing TRL would import torch."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}


@functools.cache
def _tagging_tokenizer():
    tag = r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>|<\w+_of_\w+>"  # noqa: RUF001
    tags = sorted(set(re.findall(tag, "".join(trl_templates().values()))) | {"<|user|>", "<|tool_call|>"})
    tokenizer = merging_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>", "additional_special_tokens": tags})
    return tokenizer


def tagging_tokenizer(template, **attributes):
    """Has the tags of all TRL's templates as special tokens. `template` is one's name, or a template's source."""
    tokenizer = copy.copy(_tagging_tokenizer())
    vars(tokenizer).update(chat_template=trl_templates().get(template, template), **attributes)
    return tokenizer


class Scripted(WorkflowEngine):
    """Each answer is spelt a letter a token, and ended. A list is the very ids, and an exception is raised."""

    def __init__(self, *answers, context=10_000, delay=0, tokenizer=None, data=None, **sampling):
        tokenizer = tokenizer or merging_tokenizer()
        prompts = Prompts(tokenizer, DataConfig(train="", **data or {}))
        super().__init__(Sampling(**sampling), WorkflowContext(tokenizer, prompts))
        self._answers, self._context, self._delay = list(answers), context, delay
        self.requests, self.responses = [], []

    async def agenerate(self, request):
        self.requests.append(request)
        answer, version = self._answers.pop(0), len(self.requests)
        await asyncio.sleep(self._delay)
        if isinstance(answer, Exception):
            raise answer
        ids = answer
        if isinstance(answer, str):
            ids = [token for letter in answer for token in self.tokenizer.encode(letter)]
            ids += [] if answer.endswith(tuple(request.gconfig.stop)) else [self.tokenizer.eos_token_id]
        kept = ids[: max(0, min(request.gconfig.max_new_tokens, self._context - len(request.input_ids)))]
        logprobs, reason = [-random.random() for _ in kept], "stop" if kept == ids else "length"
        self.responses.append(LLMResponse(request.input_ids, kept, logprobs, [version] * len(kept), reason))
        self.responses[-1].input_images = request.image_data or []
        return self.responses[-1]


def assert_exact(engine, episode):
    """Every sampled token is trained once, after just the ids that it was sampled after, and no other token is."""
    sampled = [
        (each.input_tokens + each.output_tokens[: place + 1], each.output_logprobs[place], each.output_versions[place])
        for each in engine.responses
        for place in range(len(each.output_tokens))
    ]
    trained = [
        (each.prompt_ids + each.output_ids[: place + 1], each.logprobs[place], each.versions[place])
        for each in episode.samples
        for place, counts in enumerate(each.loss_mask)
        if counts
    ]
    assert trained and sorted(trained) == sorted(sampled)


def whole_text(engine, sample):
    return engine.tokenizer.decode(sample.prompt_ids + sample.output_ids)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
