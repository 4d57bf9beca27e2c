"""The real `anthropic` package, against the proxy."""

import asyncio
import contextlib
import json
import urllib.request

import anthropic
import openai
import pytest

from realsys.errors import RealsysError
from realsys.rollout.workflows.agent import Agent
from support.chat import Scripted, assert_exact, call, tagging_tokenizer

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
TOOLS = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
HELLO = [{"role": "user", "content": "hello"}]
QWEN_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n42\n</parameter>\n</function>\n</tool_call>"


def given(row, base_url, api_key):
    kind = openai.OpenAI if row.get("openai") else anthropic.Anthropic
    options = {} if row.get("openai") else {"_strict_response_validation": True}
    with kind(base_url=base_url, api_key=api_key, **options) as client:
        return row["act"](client)


def run(engine, act=None, command=None, **row):
    with contextlib.closing(Agent(**{"command": command} if command else {"agent": f"{__name__}:given"})) as workflow:
        return asyncio.run(workflow.arun_episode(engine, {"act": act, **row}))


def ask(client, messages=HELLO, streamed=False, **options):
    options = {"model": "claude", "max_tokens": 200, "messages": messages} | options
    if not streamed:
        return client.messages.create(**options)
    with client.messages.stream(**options) as stream:
        return stream.get_final_message()


def thinker(*texts):
    tokenizer = tagging_tokenizer("qwen3_5_think")
    return Scripted(*(tokenizer.encode(f"{text}<|im_end|>") for text in texts), tokenizer=tokenizer)


@pytest.mark.parametrize(("streamed", "keeps_thoughts"), [(False, False), (True, True)])
def test_a_conversation_gives_the_sample_that_it_gives_through_openai(streamed, keeps_thoughts):
    def with_anthropic(client):
        options = {"system": [{"type": "text", "text": "Be brief."}], "tools": TOOLS}
        counted = client.messages.count_tokens(model="claude", messages=HELLO, **options).input_tokens
        first = ask(client, HELLO, streamed, **options)
        thought, said, asked = first.content
        assert (thought.thinking, said.text, asked.name, asked.input) == ("Hmm.", "So.", "add", {"a": 42})
        assert (first.stop_reason, first.usage.input_tokens) == ("tool_use", counted)
        history = [
            *HELLO,
            {"role": "assistant", "content": first.content[not keeps_thoughts :]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": asked.id, "content": "43"}]},
        ]
        second = ask(client, history, streamed, **options)
        assert (second.content[-1].text, second.stop_reason) == ("43", "end_turn")
        third = ask(client, [*history, {"role": "assistant", "content": second.content}, *HELLO], streamed, **options)
        return {"reward": 1, "tokens": third.usage.input_tokens + third.usage.output_tokens}

    def with_openai(client):
        tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]
        messages = [{"role": "system", "content": "Be brief."}, *HELLO]
        for _ in range(3):
            reply = client.chat.completions.create(model="gpt", messages=messages, tools=tools).choices[0].message
            results = [{"role": "tool", "tool_call_id": each.id, "content": "43"} for each in reply.tool_calls or ()]
            messages += [reply, *(results or HELLO)]
        return 1

    replies = f"Hmm.\n</think>\n\nSo.\n\n{QWEN_CALL}", "Hmm.\n</think>\n\n43", "</think>Bye"
    episode = run(engine := thinker(*replies), with_anthropic)
    assert_exact(engine, episode)
    (ours,), (theirs,) = episode.samples, run(thinker(*replies), with_openai, openai=True).samples
    assert (ours.prompt_ids, ours.output_ids, ours.loss_mask) == (
        theirs.prompt_ids,
        theirs.output_ids,
        theirs.loss_mask,
    )
    assert episode.metrics["tokens"] == len(ours.prompt_ids + ours.output_ids)


def test_stop_reasons_and_the_settings_that_an_agent_may_choose():
    def act(client):
        stopped = ask(client, streamed=True, stop_sequences=[";"], extra_body={"temperature": 0, "top_k": 1})
        assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a", "stop_sequence", ";")
        cut = ask(client, [*HELLO, {"role": "assistant", "content": "a"}, *HELLO], max_tokens=2)
        assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == ("lo", "max_tokens", None)
        one = ask(client, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
        assert [block.input for block in one.content] == [{"a": 1}]
        assert ask(client, tools=TOOLS, tool_choice={"type": "tool", "name": "add"}).content[0].input == {"a": 3}
        assert ask(client, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}).content[0].text == "{}"
        assert ask(client, [*HELLO, {"role": "assistant", "content": "It is"}]).content[0].text == ""

    forced = json.dumps({"name": "add", "arguments": {"a": 3}})
    engine = Scripted("a;", "long", call("add", a=1) + call("add", a=2), forced, "{}", "", temperature=0.7)
    episode = run(engine, act)
    assert_exact(engine, episode)
    assert len(episode.samples) == 5
    assert {(each.gconfig.temperature, each.gconfig.top_k) for each in engine.requests} == {(0.7, None)}
    assert engine.requests[3].gconfig.json_schema and engine.requests[4].gconfig.json_schema == SCHEMA
    assert engine.tokenizer.decode(engine.requests[5].input_ids).endswith("<assistant>It is")


def test_thinking_can_be_turned_off():
    run(engine := thinker("a"), lambda client: len(ask(client, thinking={"type": "disabled"}).content))
    assert engine.tokenizer.decode(engine.requests[0].input_ids).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "not 'document'"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "can't be in a message of the user"),
    ],
)
def test_a_refused_call_has_anthropics_shape_and_fails_the_episode(options, message):
    def act(client):
        with pytest.raises(anthropic.AuthenticationError) as wrong_key:
            ask(client.with_options(api_key="another"))
        with pytest.raises(anthropic.BadRequestError, match=message) as refused:
            ask(client, **options)
        bodies = [each.value.body for each in (wrong_key, refused)]
        assert [(body["type"], body["error"]["type"]) for body in bodies] == [
            ("error", "authentication_error"),
            ("error", "invalid_request_error"),
        ]
        return 0

    with pytest.raises(RealsysError, match=f"(?s)a call of the agent failed.*{message}"):
        run(Scripted(), act)


def test_the_key_may_come_as_x_api_key_beside_another_token():
    def act(client):
        headers = {"x-api-key": client.api_key, "Authorization": "Bearer the-users-own"}
        body = json.dumps({"messages": HELLO}).encode()
        with urllib.request.urlopen(urllib.request.Request(f"{client.base_url}messages", body, headers)) as reply:
            return json.load(reply)["content"] == [{"type": "text", "text": "a"}]

    assert run(Scripted("a"), act).reward == 1


PROGRAM = """
import json, os, anthropic
reply = anthropic.Anthropic().messages.create(model="any", max_tokens=9, messages=[{"role": "user", "content": "a"}])
print(json.dumps({"reward": int(reply.content[0].text), "secrets": str(dict(os.environ)).count("users-own")}))
"""


def test_a_program_gets_the_episodes_key_and_none_of_the_users(tmp_path, monkeypatch):
    for name in ("API_KEY", "AUTH_TOKEN", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"ANTHROPIC_{name}", "Authorization: users-own")
    (tmp_path / "agent.py").write_text(PROGRAM)
    episode = run(engine := Scripted("42"), command=["python", str(tmp_path / "agent.py")])
    assert_exact(engine, episode)
    assert (episode.reward, episode.metrics["secrets"]) == (42, 0)
