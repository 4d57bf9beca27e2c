"""The real `openai` package, against the proxy."""

import asyncio
import contextlib
import json
import time

import openai
import pytest

from realsys.config.file import load_config
from realsys.errors import ConfigError, RealsysError
from realsys.rollout.deadline import clock_stopped
from realsys.rollout.episode import Timed
from realsys.rollout.workflows.agent import Agent
from support.chat import Scripted, assert_exact, call, tagging_tokenizer
from support.control import alive, until
from support.tiny import write_task

ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
HELLO = [{"role": "user", "content": "hello"}]


def given(row, base_url, api_key):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        return row["act"](client)


async def blocking(row, base_url, api_key):
    return given(row, base_url, api_key)


def reads_the_environment(row):
    return 1


def run(engine, row, seconds=60, **args):
    args = args if "command" in args else {"agent": f"{__name__}:given"} | args
    with contextlib.closing(Agent(**args)) as workflow:
        return asyncio.run(Timed(workflow, seconds).arun_episode(engine, {"act": row} if callable(row) else row))


def ask(client, messages=HELLO, **options):
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_loop_with_tools_is_one_sample(streamed):
    def turn(client, messages):
        options = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": ADD}]}
        if not streamed:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    def act(client):
        first = turn(client, HELLO)
        (asked,) = first.message.tool_calls
        assert (first.finish_reason, json.loads(asked.function.arguments)) == ("tool_calls", {"a": 42})
        second = turn(client, [*HELLO, first.message, {"role": "tool", "tool_call_id": asked.id, "content": "43"}])
        return {"reward": second.message.content == "these", "extra": 2}

    engine = Scripted("the " + call("add", a=42), "these")
    episode = run(engine, act)
    assert_exact(engine, episode)
    assert (len(episode.samples), episode.reward, episode.metrics) == (
        1,
        1,
        {"turns": 2, "extra": 2, "tools/malformed_calls": 0, "tools/unknown_calls": 0},
    )


def test_the_responses_api_joins_by_items_and_by_id():
    def act(client):
        options = {"model": "any", "instructions": "Be brief.", "tools": [{"type": "function", **ADD}]}
        first = client.responses.create(input="hello", **options)
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "43"}
        with client.responses.stream(input=[*HELLO, *first.output, result], **options) as stream:
            second = stream.get_final_response()
        third = client.responses.create(input="sure?", previous_response_id=second.id, max_output_tokens=2, **options)
        return (second.output_text, third.output_text, third.status) == ("these", "ye", "incomplete")

    engine = Scripted(call("add", a=42), "these", "yes")
    episode = run(engine, act)
    assert_exact(engine, episode)
    assert (len(episode.samples), episode.reward) == (1, 1)


TOOLS = [{"type": "function", "function": ADD}]
STRICT = [{"type": "function", "function": ADD | {"strict": True}}]
QWEN_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n42\n</parameter>\n</function>\n</tool_call>"
OSS_THOUGHT = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>"
THINKERS = {
    "qwen3_5_think": [f"Hmm.\n</think>\n\n{QWEN_CALL}<|im_end|>", "Hmm.\n</think>\n\n43<|im_end|>"],
    "gptoss": [
        OSS_THOUGHT + 'commentary to=functions.add <|constrain|>json<|message|>{"a": 42}<|call|>',
        OSS_THOUGHT + "final<|message|>43<|return|>",
    ],
}


def saying(template, *texts, **sampling):
    tokenizer = tagging_tokenizer(template)
    return Scripted(*map(tokenizer.encode, texts), tokenizer=tokenizer, **sampling)


@pytest.mark.parametrize("template", THINKERS)
@pytest.mark.parametrize("kept", [None, "reasoning", "reasoning_content"])
def test_thoughts_come_apart_and_the_ids_continue_with_or_without_them(template, kept):
    def act(client):
        with client.chat.completions.stream(model="any", messages=HELLO, tools=STRICT) as stream:
            first = stream.get_final_completion().choices[0].message
        assert (first.reasoning_content, first.reasoning, bool(first.content)) == ("Hmm.", "Hmm.", False)
        back = first.model_dump(include={"role", "tool_calls", kept})
        history = [*HELLO, back, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "43"}]
        second = ask(client, history, tools=STRICT, prompt_cache_retention="24h").choices[0].message
        assert (second.reasoning_content, second.content) == ("Hmm.", "43")
        back.pop(kept, None)  # many agents drop the thoughts of earlier turns
        ask(client, [*history, second, *HELLO], tools=STRICT)

    engine = saying(template, *THINKERS[template], THINKERS[template][1])
    episode = run(engine, act)
    assert_exact(engine, episode)
    assert len(episode.samples) == 1
    assert episode.messages[2]["content"] == THINKERS[template][1].rpartition("<|")[0]


@pytest.mark.parametrize("template", THINKERS)
@pytest.mark.parametrize("first_kept", [0, 1])
def test_reasoning_items_go_round(template, first_kept):
    def act(client):
        options = {"model": "any", "tools": [{"type": "function", "strict": True, **ADD}], "store": False}
        with client.responses.stream(input="hello", **options) as stream:
            deltas = [event.delta for event in stream if event.type == "response.reasoning_text.delta"]
            thought, asked = stream.get_final_response().output
        assert (deltas, thought.type, thought.content[0].text) == (["Hmm."], "reasoning", "Hmm.")
        result = {"type": "function_call_output", "call_id": asked.call_id, "output": "43"}
        second = client.responses.create(input=[*HELLO, *[thought, asked][first_kept:], result], **options)
        assert ([item.type for item in second.output], second.output_text) == (["reasoning", "message"], "43")
        client.responses.create(input=[*HELLO, asked, result, *second.output, *HELLO], **options)

    engine = saying(template, *THINKERS[template], THINKERS[template][1])
    episode = run(engine, act)
    assert_exact(engine, episode)
    assert len(episode.samples) == 1


def test_of_equal_answers_the_one_whose_thoughts_come_back_is_continued():
    def act(client):
        first = ask(client, n=2).choices[0].message
        ask(client, [*HELLO, first, *HELLO])

    engine = Scripted("<think>one</think>a", "<think>two</think>a", "b")
    assert_exact(engine, run(engine, act))
    assert "<think>one</think>a" in engine.tokenizer.decode(engine.requests[-1].input_ids)


def test_template_arguments_reach_the_template():
    def act(client):
        options = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
        reply = ask(client, **options).choices[0].message
        assert client.responses.create(input=[*HELLO, reply, *HELLO], model="any", **options).output_text == "b"

    engine = saying("qwen3_5_think", "a<|im_end|>", "b<|im_end|>")
    assert len(run(engine, act).samples) == 1
    assert all(engine.tokenizer.decode(each.input_ids).endswith("</think>\n\n") for each in engine.requests)
    engine = saying("gptoss", THINKERS["gptoss"][1])
    run(engine, lambda client: len(ask(client, reasoning_effort="high").choices))
    assert "Reasoning: high" in engine.tokenizer.decode(engine.requests[0].input_ids)


def test_without_parallel_calls_an_agent_gets_one():
    def act(client):
        options = {"tools": TOOLS, "parallel_tool_calls": False}
        (asked,) = (message := ask(client, **options).choices[0].message).tool_calls
        ask(client, [*HELLO, message, {"role": "tool", "tool_call_id": asked.id, "content": "2"}], **options)
        options["tools"] = [{"type": "function", **ADD}]
        return len(client.responses.create(model="any", input="hello", **options).output)

    engine = Scripted(call("add", a=1) + call("add", a=2), "done", call("add", a=1) + call("add", a=2))
    episode = run(engine, act)
    assert (len(episode.samples), episode.reward) == (2, 1)


@pytest.mark.parametrize("can_guide", [True, False])
@pytest.mark.parametrize("wrong", [QWEN_CALL.replace("42", "many"), "<tool_call>\n<function=add>42</function>"])
def test_an_agent_never_gets_a_call_that_breaks_a_strict_schema(can_guide, wrong):
    def act(client):
        message = ask(client, tools=STRICT).choices[0].message
        calls = [each.function.arguments for each in message.tool_calls or ()]
        assert (calls, message.content) == ((['{"a": 7}'], None) if can_guide else ([], wrong))

    engine = saying("qwen3_5_think", f"</think>{wrong}<|im_end|>", '{"name": "add", "arguments": {"a": 7}}<|im_end|>')
    engine._workflow_context.can_guide = can_guide
    episode = run(engine, act)
    assert_exact(engine, episode)
    assert episode.metrics["tools/schema_violations"] + episode.metrics["tools/malformed_calls"] == 1
    assert [each.gconfig.json_schema is not None for each in engine.requests] == [False, True][: 1 + can_guide]


def test_a_guided_answer_is_content_even_where_the_template_opens_a_thought():
    def act(client):
        return ask(client, response_format={"type": "json_object"}).choices[0].message.content == "{}"

    assert run(saying("qwen3_5_think", "{}<|im_end|>"), act).reward == 1


def test_the_run_decides_how_to_sample_and_the_agent_where_to_stop():
    def act(client):
        choices = ask(client, temperature=0, top_p=0.1, max_tokens=999, stop=";", n=2, seed=1).choices
        return sorted(choice.message.content for choice in choices) == ["a", "b"]

    engine = Scripted("a;", "b;", temperature=0.7, max_new_tokens=9)
    episode = run(engine, act, agent=f"{__name__}:blocking")
    assert_exact(engine, episode)
    assert (len(episode.samples), episode.reward) == (2, 1)
    assert all(each.gconfig == engine.gconfig.model_copy(update={"stop": [";"]}) for each in engine.requests)


def test_an_api_key_works_only_for_its_own_episode():
    keys = []

    def act(client):
        keys.append(client.api_key)
        for key in ("another", *keys[:-1]):
            with pytest.raises(openai.AuthenticationError):
                ask(client.with_options(api_key=key))
        return len(ask(client).choices)

    with contextlib.closing(Agent(agent=f"{__name__}:given")) as workflow:
        assert [asyncio.run(workflow.arun_episode(Scripted("a"), {"act": act})).reward for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [(RealsysError("no token came"), {}, "no token came"), ("b", {"logprobs": True}, "logprobs is not supported")],
)
def test_a_failed_call_fails_the_episode_even_if_the_agent_catches_it(second, options, message):
    def act(client):
        ask(client)
        with contextlib.suppress(openai.OpenAIError):
            ask(client, **options)
        return 0

    with pytest.raises(RealsysError, match=message):
        run(Scripted("a", second), act)


def test_max_turns_and_the_timeout_end_an_agent():
    def talk(client):
        while True:
            ask(client)

    with pytest.raises(openai.BadRequestError, match="over 3 calls"):
        run(Scripted(*"abc"), talk, max_turns=3)
    with pytest.raises(RealsysError, match="neither generated nor ended"):
        run(Scripted(), lambda client: time.sleep(2), seconds=0.3)


def test_the_episode_timeout_is_suspended_during_a_call():
    class Slow(Scripted):
        async def agenerate(self, request):
            with clock_stopped():
                return await super().agenerate(request)

    assert run(Slow("a", delay=2.5), lambda client: len(ask(client).choices), seconds=2).reward == 1


def test_an_agent_that_never_calls_the_proxy_is_an_error():
    with pytest.raises(ConfigError, match="give it as command"):
        Agent(agent=f"{__name__}:reads_the_environment")
    with pytest.raises(ConfigError, match="made no call"):
        run(Scripted(), lambda client: 1)


PROGRAM = """
import json, subprocess, sys, openai
client, row = openai.OpenAI(), json.load(sys.stdin)
left = subprocess.Popen(["sleep", "300"])
print("thinking")
text = client.chat.completions.create(model="any", messages=row["messages"]).choices[0].message.content
print(json.dumps({"reward": int(text), "left": left.pid}))
"""


def test_an_agent_program_gets_its_url_and_key_from_the_environment(tmp_path):
    (tmp_path / "agent.py").write_text(PROGRAM)
    engine = Scripted("42")
    config = write_task(tmp_path, "m", workflow={"path": "agent", "args": {"command": "python agent.py"}})
    episode = run(engine, {"messages": HELLO}, **load_config(config).workflow.args)
    assert_exact(engine, episode)
    assert episode.reward == 42
    until(lambda: not alive(episode.metrics["left"]))
    with pytest.raises(RealsysError, match="code 3:\nbroken"):
        run(Scripted(), {}, command="sh -c 'echo broken >&2; exit 3'")
    with pytest.raises(ConfigError, match="should be its reward, or null, not 'done'"):
        run(Scripted(), {}, command="echo done")
