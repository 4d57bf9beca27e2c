"""Every template that TRL ships. The model writes what its template renders, and the template is the reference."""

import asyncio
import json

import pytest
from transformers.utils import get_json_schema

from realsys.rollout.workflows.multi_turn import MultiTurn
from support.chat import Scripted, assert_exact, tagging_tokenizer, trl_templates

# With which a model ends its turn, from the families' generation configs. The code under test is told only of <eos>.
ENDS = """<eos> <|im_end|> <|eot_id|> <|call|> <|return|> <|observation|> <|user|> <turn|> <|tool_response> <|eot|>
    </assistant> <|content_model_end_sampling|> <｜end▁of▁sentence｜> <end_of_turn> <end_of_utterance>
    <|END_OF_TURN_TOKEN|>""".split()  # noqa: RUF001, SIM905
CALLS = [
    {"code": "75001", "days": 3, "sizes": [1.5, 2], "exact": True, "more": {"a": [1]}},
    {"code": "it's\n  two lines", "days": -1, "sizes": [], "exact": False, "more": {}},
]
HERMES = "".join(f"<tool_call>{json.dumps({'name': 'look', 'arguments': each})}</tool_call>" for each in CALLS)
ran = []


def look(code: str, days: int, sizes: list[float], exact: bool, more: dict) -> str:
    """Look it up.

    Args:
        code: A postal code.
        days: How many.
        sizes: Some sizes.
        exact: Whether to be exact.
        more: The rest.
    """
    ran.append({"code": code, "days": days, "sizes": sizes, "exact": exact, "more": more})
    return f"result{len(ran)}"


class Asking:
    def reset(self):
        self.heard = []
        ran.clear()

    def step(self, text):
        self.heard.append(text)
        return "And then?", 1.0, len(self.heard) == 2


class Reference:
    """Plain `apply_chat_template`, and the model that it describes."""

    def __init__(self, name):
        self.tokenizer = tagging_tokenizer(name)
        self.ends = {self.tokenizer.convert_tokens_to_ids(token) for token in ENDS}
        self.in_parts = name.startswith(("idefics", "llava", "smolvlm"))
        # DeepSeek-V3's templates show no tools, so their list is added to the system message.
        self.dump = json.dumps if name.startswith("deepseekv3") and "training" not in name else dict
        self.count = 1 if name.startswith(("gptoss", "llama3")) else 2  # these have no parallel calls

    def ids(self, messages, reply=True):
        text = self.tokenizer.apply_chat_template(
            messages, tools=[get_json_schema(look)], add_generation_prompt=reply, tokenize=False
        )
        return self.tokenizer.encode(text)

    def exchange(self):
        calls = [
            {"id": f"call0000{n}", "type": "function", "function": {"name": "look", "arguments": self.dump(each)}}
            for n, each in enumerate(CALLS[: self.count])
        ]
        results = [
            {"role": "tool", "name": "look", "tool_call_id": call["id"], "content": f"result{n + 1}"}
            for n, call in enumerate(calls)
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls}, results

    def renders_calls(self):
        asking, results = self.exchange()
        try:
            text = self.tokenizer.decode(self.ids([{"role": "user", "content": "Go."}, asking, *results]))
        except Exception:
            return False
        return "75001" in text and "result1" in text

    def turn(self, before, message, after):
        """The ids that the model samples for `message`, and the template's ids from there to the next reply."""
        prompt, decode = self.ids(before), self.tokenizer.decode
        closed = decode(prompt).rstrip().endswith(("</think>", "<channel|>"))
        thought = {} if closed else dict.fromkeys(["reasoning_content", "thinking"], "Hmm.")
        last, whole = self.ids([*before, message | thought], False), self.ids([*before, message | thought, *after])
        source = whole if "tool_calls" in message else last
        start = next((n for n, (one, two) in enumerate(zip(prompt, source, strict=False)) if one != two), len(prompt))
        said = [*source[start:], self.tokenizer.convert_tokens_to_ids("<|user|>")]  # GLM's, if no other comes first
        said = said[: next(n for n, token in enumerate(said) if token in self.ends) + 1]
        if decode(prompt).rstrip().endswith("<think>") and "</think>" not in decode(said):
            said = self.tokenizer.encode("Hmm.</think>") + said
        words = "two lines" if self.count == 2 else "75001"
        rest = self.tokenizer.encode(decode(whole).rpartition(message["content"] or words)[2])
        closers = self.ends | ({self.tokenizer.convert_tokens_to_ids("<|end|>")} if message["content"] else set())
        return said, rest[next(n for n, token in enumerate(rest) if token in closers) + 1 :]


def play(engine):
    workflow = MultiTurn(tools=f"{__name__}:look", environment=f"{__name__}:Asking")
    episode = asyncio.run(workflow.arun_episode(engine, {"prompt": "Go."}))
    assert_exact(engine, episode)
    assert (len(episode.samples), episode.reward, episode.metrics["tools/failure_frequency"]) == (1, 2, 0)
    return episode


@pytest.mark.parametrize("name", trl_templates())
def test_a_thought_calls_their_results_and_a_second_turn_go_round(name):
    reference = Reference(name)
    tokenizer = reference.tokenizer
    if not reference.renders_calls():  # then tools are spelt out as text
        engine = Scripted(
            f"<think>Hmm.</think>{HERMES}", "</think>Found.", "</think>Done.", tokenizer=tokenizer, max_new_tokens=999
        )
        text = tokenizer.decode(play(engine).samples[0].prompt_ids + engine.requests[-1].input_ids)
        assert repr(ran) == repr(CALLS)
        assert all(each in text for each in ("A postal code.", "result1", "result2", "And then?"))
        return

    question, answer = {"role": "user", "content": "Go."}, {"role": "assistant", "content": "Found."}
    asking, results = reference.exchange()
    calling, to_results = reference.turn([question], asking, results)
    answering, to_question = reference.turn([question, asking, *results], answer, [question | {"content": "And then?"}])
    engine = Scripted(calling, answering, answering, tokenizer=tokenizer, max_new_tokens=999)
    episode = play(engine)

    assert repr(ran) == repr(CALLS[: reference.count])  # `repr` tells 1 from True
    (sample,), prompt = episode.samples, reference.ids([question])
    expected = calling + to_results + answering + to_question + answering
    assert tokenizer.decode(sample.output_ids) == tokenizer.decode(expected)
    assert sample.output_ids == expected
    if "A postal code." in tokenizer.decode(prompt):
        assert sample.prompt_ids == prompt
    assert "A postal code." in tokenizer.decode(sample.prompt_ids)

    template, opening = engine.chat_template, engine.chat_template.render([question]).opening
    assert {calling[-1], answering[-1]} <= template.end_ids
    assert template.end_ids.isdisjoint(calling[:-1] + answering[:-1])
    parsed = template.parse(text := template.written(calling), [get_json_schema(look)], opening)
    assert (parsed.thoughts, parsed.content.strip()) == ("Hmm." if "Hmm." in text else "", "")
    opening = template.render([question, asking, *results]).opening
    content = template.parse(template.written(answering), opening=opening).content
    # After results, DiffusionGemma's template leaves the turn's header to the model.
    assert content.removeprefix("<|turn>model").strip() == "Found."
