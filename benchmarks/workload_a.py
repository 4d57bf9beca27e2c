"""Workload A, which every system in `agents.py` runs: four turns after a long system prompt, with a tool between them.

A small model does not call tools reliably, so every turn counts as a call, for a page that its tokens choose. A page is
TOOL_TOKENS long with the template's markup. Every system gets the same ids for the prompts and the pages.

As a program, it runs on TRL, with the `job.json` and `rows.jsonl` in the folder that it is given.
"""

import bisect
import collections
import json
import os
import sys
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

PROMPTS, SAMPLES, TURNS, TURN_TOKENS, TOOL_TOKENS, SYSTEM_TOKENS, PAGES = 4, 4, 4, 48, 64, 1000, 64
# ChatML with tools, since TRL refuses a template without them, such as SmolLM2's.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{% if loop.first and tools %}{{ '\nTools: ' }}{{ tools | tojson }}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_pages: list[str] = []


def read_page(number: int) -> str:
    """Read a page of worked solutions.

    Args:
        number: The page's number.
    """
    return _pages[number]


def page_for(turn: list[int]) -> int:
    return zlib.crc32(repr(turn).encode()) % PAGES


def prepare(model: str, data: list[dict], count: int, system_tokens: int) -> tuple[list[dict], list[dict]]:
    """`count` rows, and the pages. The system prompt and the pages are worked examples from the end of GSM8K."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    examples = [f"{row['question']}\n{row['answer']}\n\n" for row in reversed(data[count:])]

    def encode(messages: list[dict], **options: object) -> list[int]:
        return tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, return_dict=False, **options)

    def system_ids(text: str) -> list[int]:
        return encode([{"role": "system", "content": text}], tools=[read_page])

    def page_ids(text: str) -> list[int]:
        """What TRL puts between two turns: all that follows the first one's end token."""
        newline = tokenizer.encode("\n", add_special_tokens=False)
        return newline + encode([{"role": "tool", "content": text}], add_generation_prompt=True)

    system = _cut("".join(examples[PAGES : PAGES + 50]), system_ids, system_tokens)
    pages = [_cut(3 * text, page_ids, TOOL_TOKENS) for text in examples[:PAGES]]
    rows = []
    for number, row in enumerate(data[:count]):
        chat = [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}]
        ids = encode(chat, tools=[read_page], add_generation_prompt=True)
        rows.append({"prompt": chat, "ids": ids, "length": len(ids), "number": number})
    return rows, [{"text": text, "ids": page_ids(text)} for text in pages]


def _cut(text: str, encode: Callable[[str], list[int]], tokens: int) -> str:
    """A beginning of the text that comes to exactly `tokens`. The count grows with the text only roughly."""
    near = bisect.bisect_left(range(len(text)), tokens, key=lambda end: len(encode(text[:end])))
    for end in sorted(range(max(0, near - 40), near + 40), key=lambda end: abs(end - near)):
        if len(encode(text[:end])) == tokens:
            return text[:end]
    raise ValueError(f"no beginning of {text[:40]!r} comes to {tokens} tokens with the template's markup")


class Agent:
    """It joins the ids itself, as docs/library.md shows, with only what the first release has."""

    def __init__(self, pages: list[list[int]], tally: str, checkout: str) -> None:
        import realsys

        assert Path(realsys.__file__).resolve().parents[1] == Path(checkout), f"{realsys.__file__} is another realsys"
        self._realsys, self._pages, self._tally, self._begun = realsys, pages, os.environ[tally], collections.Counter()

    async def arun_episode(self, engine, data):
        number, rid = self._begun[data["number"]], uuid.uuid4().hex
        self._begun[data["number"]] += 1
        turn = await self._turn(engine, rid, data["ids"])
        samples = [sample := self._realsys.Sample.from_response(turn)]
        for _ in range(TURNS - 1):
            page, gap = self._pages[page_for(turn.output_tokens)], [0] * TOOL_TOKENS
            history = [*sample.prompt_ids, *sample.output_ids, *page]
            turn = await self._turn(engine, rid, history)
            sample.output_ids = sample.output_ids + page + turn.output_tokens
            sample.loss_mask = sample.loss_mask + gap + [1] * len(turn.output_tokens)
            sample.logprobs = sample.logprobs + gap + turn.output_logprobs
            sample.versions = sample.versions + gap + turn.output_versions
        if number % 2:  # it writes its last turn again, and both are trained
            samples.append(self._realsys.Sample.from_response(await self._turn(engine, rid, history)))
        return self._realsys.Episode(samples, reward=zlib.crc32(repr((number, sample.output_ids)).encode()) / 2**32)

    async def _turn(self, engine, rid, ids):
        response = await engine.agenerate(self._realsys.LLMRequest(rid, ids, engine.gconfig))
        with open(self._tally, "a") as file:
            file.write(f"{len(response.output_tokens)}\n")
        return response


def run_trl(out: Path, job: dict) -> None:
    """GRPOTrainer's own tool loop. Only its parser is replaced, by one that finds a call in every turn."""
    import transformers
    from trl.trainer import grpo_trainer

    import workload_t

    turn_tokens = job["generation"]["max_new_tokens"]

    def parse_response(tokenizer, ids, **context):
        call = {"type": "function", "function": {"name": "read_page", "arguments": {"number": page_for(ids)}}}
        return {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True), "tool_calls": [call]}

    def reward(completion_ids, **columns):
        turns = [turn for ids in completion_ids for turn in split_turns(ids, turn_tokens, job["pages"])]
        workload_t.tallied_reward(turns)
        return workload_t.reward(completion_ids)

    _pages.extend(page["text"] for page in job["pages"])
    grpo_trainer.parse_response = parse_response
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    tokenizer.chat_template = TEMPLATE
    tokenizer.response_template = {}  # TRL parses turns only if there is one, and has none for this chat template
    config = {"max_tool_calling_iterations": TURNS - 1}
    workload_t.run_trl(out, job, reward, config, processing_class=tokenizer, tools=[read_page])


def split_turns(ids: list[int], turn_tokens: int, pages: list[dict]) -> list[list[int]]:
    """An episode's turns. It asserts their number and length, and that the right page follows each but the last."""
    stride = turn_tokens + TOOL_TOKENS
    assert len(ids) == TURNS * stride - TOOL_TOKENS, f"an episode has {len(ids)} tokens"
    turns = [ids[start : start + turn_tokens] for start in range(0, len(ids), stride)]
    assert ids == [token for turn in turns for token in turn + pages[page_for(turn)]["ids"]][:-TOOL_TOKENS]
    return turns


if __name__ == "__main__":
    run_trl(Path(sys.argv[1]), json.loads(Path(sys.argv[1], "job.json").read_text()))
