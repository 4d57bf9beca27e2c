import asyncio
import json
import random
import shutil

import pytest

import realsys
from realsys.chat.formats import FORMATS, ToolFormat
from realsys.chat.template import ChatTemplate
from realsys.config import RunConfig
from realsys.errors import ConfigError
from realsys.rollout.workflows.multi_turn import MultiTurn
from realsys.runs.preflight import check_inputs
from support.chat import Scripted, assert_exact, call, tagging_tokenizer, whole_text
from support.tiny import make_tokenizer

PROPERTIES = {"n": {"type": "integer"}, "s": {"type": "string"}, "o": {"$ref": "#/$defs/o"}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"properties": PROPERTIES}}}]
USER = {"role": "user", "content": "Go."}
XML = "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
# A format that is in no table.
ODD = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }} {{ m.content }}{% for c in m.tool_calls or [] %}"
    "<run> {{ c.function.name }} with {{ c.function.arguments | tojson }}</run>{% endfor %}<eos>{% endfor %}assistant"
)
ODD_CALLS = {"open_pattern": r"<run> (?P<name>\w+) with", "close": "</run>", "content": "json"}


def double(n: int) -> int:
    """Double it.

    Args:
        n: A number.
    """
    return 2 * n


def parse(template, text, **options):
    template = ChatTemplate(tagging_tokenizer(template))
    return template.parse(text, TOOLS, template.render([USER], TOOLS).opening, **options)


def play(template, *answers, **options):
    engine = Scripted(*answers, tokenizer=tagging_tokenizer(template), **options)
    episode = asyncio.run(MultiTurn(tools=f"{__name__}:double").arun_episode(engine, {"prompt": "Go."}))
    assert_exact(engine, episode)
    (sample,) = episode.samples
    return episode, whole_text(engine, sample)


@pytest.mark.parametrize(
    ("template", "text", "arguments"),
    [
        # As models write them, where the template renders no call, or renders it otherwise.
        ("phi4_mini", '<|tool_call|>[{"name": "f", "arguments": {"n": 1}}]<|/tool_call|>', {"n": 1}),
        ("phi4_mini", 'functools[{"name": "f", "arguments": {"n": 1}}]', {"n": 1}),
        ("lfm2", "<|tool_call_start|>[f(s='it's\n\\d', n=1,)]<|tool_call_end|>", {"s": "it's\n\\d", "n": 1}),
        (
            "olmo3_think",
            '</think><function_calls>f(o={"a": [None, True]})</function_calls>',
            {"o": {"a": [None, True]}},
        ),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}', {"n": 1}),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": "1"}}', {"n": 1}),
        ("qwen3_coder", "<function=f>\n<parameter=s>\n 1\n\n</parameter>\n</function>", {"s": " 1\n"}),
        ("qwen3_coder", "<function=f><parameter=o>{'a': True}</parameter></function>", {"o": {"a": True}}),
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"s\\": \\"<think>\\"}"}', {"s": "<think>"}),
        ("glm4moe", '{"name": "f", "arguments": {}}', {}),
        ("gemma3", call("f", n=1), {"n": 1}),
    ],
)
def test_calls_as_models_write_them(template, text, arguments):
    parsed = parse(template, text)
    assert repr([(each.name, each.arguments, each.error) for each in parsed.calls]) == repr([("f", arguments, "")])
    assert parsed.content == ""


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {oops}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"s": "\\ud800"}}</tool_call>'),
        ("qwen3", "<tool_call>" + "[" * 5000),
        ("qwen3", XML),  # another family's
        ("qwen3_coder", "<tool_call><function=f>\n<parameter=n>\n1\n</function></tool_call>"),
        ("qwen3_coder", "<tool_call>f(1)</tool_call>"),
        ("glm4moe", "<tool_call>f<arg_key>n</arg_key>1</tool_call>"),
        ("lfm2_v2", "<|tool_call_start|>[f(1)]<|tool_call_end|>"),
        ("gemma4", "<|tool_call>f{n:1}<tool_call|>"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_is_reported_and_stays_text(template, text):
    parsed = parse(template, f"{call('f', n=2)}So {text}")
    assert [(each.name, "can't be read" in each.error) for each in parsed.calls] == [("f", False), ("", True)]
    assert parsed.content == parsed.prose == f"So {text}"


@pytest.mark.parametrize(
    ("template", "opening"), [("qwen3", "<think>"), ("qwen3", ""), ("qwen3_thinking_2507", ""), ("gemma3", "<think>")]
)
def test_only_calls_after_the_thoughts_run(template, opening):
    episode, _ = play(template, f"{opening}{call('double', n=1)}</think>{call('double', n=2)}", "</think>4")
    assert [each["content"] for each in episode.messages if each["role"] == "tool"] == ["4"]
    parsed = parse(template, f"{opening}\nTry {call('f')}\n</think>\n\nNo need.")
    assert (parsed.thoughts, parsed.content, parsed.calls) == (f"Try {call('f')}", "No need.", [])


def test_a_call_in_a_thought_that_never_ends_does_not_run():
    assert parse("qwen3_5_think", XML, cut_off=True).calls == []
    ((name, _, _, error, _),) = parse("qwen3_5_think", XML).calls
    assert (name, "inside your thoughts" in error) == ("", True)


@pytest.mark.parametrize("template", ["qwen3", "gemma4", "gptoss", "gemma3", "mistral_large_4", "deepseekv3_v5"])
def test_a_malformed_call_and_an_unknown_tool_are_told_and_counted(template):
    episode, text = play(template, "<tool_call>{oops</tool_call>", call("triple", n=1), call("double", n=21), "42")
    assert text.index("can't be read") < text.index("no tool called 'triple'. The tools are: double") < text.index("42")
    counts = [episode.metrics[f"tools/{name}"] for name in ("malformed_calls", "unknown_calls", "failure_frequency")]
    assert counts == [1, 1, 2 / 3]


def test_a_stop_string_may_close_a_call_or_follow_it():
    bare = json.dumps({"name": "double", "arguments": {"n": 2}})
    episode, text = play("qwen2_5", call("double", n=1), f"{bare};", "done", stop=["</tool_call>", ";"])
    assert [each["content"] for each in episode.messages] == ["", "2", "", "4", "done"]
    assert "}}</tool_call><|im_end|>\n<|im_start|>user" in text


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "glm4_7", "mistral_large_4"])
def test_a_stream_in_any_pieces_gives_what_the_whole_reply_gives(template):
    rng, chat = random.Random(0), ChatTemplate(tagging_tokenizer(template))
    pieces = [
        "<think>",
        "<think>a</think>",
        " b\n",
        "<",
        call("f", n=1),
        XML,
        "<tool_call>{",
        '[TOOL_CALLS]f[ARGS]{"n": 1}',
    ]
    if template == "gptoss":
        pieces += ["<|channel|>analysis<|message|>c<|end|>", "<|start|>assistant<|channel|>final<|message|>"]
    for _ in range(25):
        text = "".join(rng.choices(pieces, k=4))
        whole, parser = chat.parse(text, TOOLS), chat.parser(TOOLS)
        cuts = sorted(rng.choices(range(len(text)), k=12))
        sent = [parser.feed(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parser.finish() == whole
        assert [*map("".join, zip(*sent, parser.unstreamed(), strict=True))] == [whole.thoughts, whole.content]


def test_a_prefill_counts_for_parsing_and_is_not_repeated():
    chat = ChatTemplate(tagging_tokenizer("qwen2_5"))

    def continued(prefill, text):
        return chat.parse(text, TOOLS, chat.render([USER, {"role": "assistant", "content": prefill}], TOOLS).opening)

    parsed = continued("<think>Let", f" me {call('f')}</think>Yes")
    assert (parsed.thoughts, parsed.content, parsed.calls) == (f"me {call('f')}", "Yes", [])
    assert continued("It is", " 4").content == " 4"
    assert continued('<tool_call>{"name": "f", ', '"arguments": {"n": 1}}</tool_call>').calls[0].arguments == {"n": 1}


@pytest.mark.parametrize("way", ["table", "config", "tokenizer"])
def test_a_new_format_takes_one_entry(way, monkeypatch):
    own = {"start_anchor": "assistant", "fields": {"tool_calls": ODD_CALLS, "thinking": {"open": "((", "close": "))"}}}
    tokenizer = tagging_tokenizer(ODD, response_template=own if way == "tokenizer" else None)
    if way == "table":
        monkeypatch.setitem(FORMATS, "odd", ToolFormat(ODD_CALLS, "<run>"))
    chat = ChatTemplate(tokenizer, tool_format=ODD_CALLS if way == "config" else None)
    chat.check_tools()
    parsed = chat.parse('((Hmm))<run> f with {"n": 1}</run><run> f</run>', TOOLS)
    assert [(each.name, each.arguments) for each in parsed.calls] == [("f", {"n": 1}), ("", {})]
    assert parsed.thoughts == ("Hmm" if way == "tokenizer" else "")


def test_a_response_template_may_count_the_prompts_tag_and_the_end_token_as_its_own():
    calls = {"open_pattern": r'\{"name": "(?P<name>\w+)", "parameters":', "close": "}<|eot_id|>", "content": "json"}
    thoughts = {"open_pattern": r"(?=.*</think>)", "close": "</think>"}
    own = {"start_anchor_pattern": "assistant\n<think>", "fields": {"tool_calls": calls, "reasoning_content": thoughts}}
    chat = ChatTemplate(tagging_tokenizer("llama3_1", response_template=own))
    chat.check_tools()
    opening, text = chat.opening("assistant\n<think>"), '{"name": "f", "parameters": {"n": 1}}'
    assert [each.arguments for each in chat.parse(f"Hmm</think>{text}", TOOLS, opening).calls] == [{"n": 1}]
    assert chat.parse(f"Hmm {text}", TOOLS, opening).calls == []


def test_a_model_whose_calls_cannot_be_read_is_refused_before_it_runs(tiny_model, tmp_path, server):
    (tokenizer := make_tokenizer()).chat_template = ODD
    tokenizer.save_pretrained(shutil.copytree(tiny_model, tmp_path / "odd"))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
    workflow, refusal = {"tools": f"{__name__}:double"}, "writes as .*<run> function_name with.*Set data.tool_format"

    def check(**data):
        data["train"] = str(tmp_path / "rows.jsonl")
        given = {"model": str(tmp_path / "odd"), "data": data, "workflow": {"path": "multi_turn", "args": workflow}}
        check_inputs(RunConfig(**given), dry_run=True)

    with pytest.raises(ConfigError, match=f"no known format.*{refusal}"):
        check()
    with pytest.raises(ConfigError, match=f"data.tool_format does not read.*{refusal}"):
        check(tool_format="glm")
    with pytest.raises(ConfigError, match="did you mean 'hermes'"):
        check(tool_format="hermez")
    with pytest.raises(ConfigError, match=r"data\.tool_format is not a valid response template.*'open'"):
        check(tool_format={"opening": "<run>"})
    check(tool_format=ODD_CALLS)
    client = realsys.make_client("builtin", server.url)
    with client, realsys.RolloutEngine(client, 1, tokenizer=tokenizer) as engine:  # noqa: SIM117
        with pytest.raises(ConfigError, match=refusal):
            engine.submit({"prompt": "a"}, MultiTurn(**workflow))
    with pytest.raises(ConfigError, match=refusal):  # an agent's tools are known only at its first call
        asyncio.run(realsys.Conversation(Scripted(tokenizer=tokenizer)).reply([USER], TOOLS))
    episode, text = play(ODD, call("double", n=21), "42", data={"tool_format": "text"})
    assert (episode.messages[1]["content"], "To call one, write:\n<tool_call>" in text) == ("42", True)
