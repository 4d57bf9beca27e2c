"""A model that says what the test wants, in ids that its tokenizer would not choose."""

import asyncio
import json
import random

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


class Scripted(WorkflowEngine):
    """Each answer is spelt a letter a token. One that is an exception is raised."""

    def __init__(self, *answers, context=10_000, delay=0, **sampling):
        tokenizer = merging_tokenizer()
        super().__init__(Sampling(**sampling), WorkflowContext(tokenizer, Prompts(tokenizer, DataConfig(train=""))))
        self._answers, self._context, self._delay = list(answers), context, delay
        self.requests, self.responses = [], []

    async def agenerate(self, request):
        self.requests.append(request)
        answer, version = self._answers.pop(0), len(self.requests)
        await asyncio.sleep(self._delay)
        if isinstance(answer, Exception):
            raise answer
        ids = [token for letter in answer for token in self.tokenizer.encode(letter)]
        ids += [] if answer.endswith(tuple(request.gconfig.stop)) else [END]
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
