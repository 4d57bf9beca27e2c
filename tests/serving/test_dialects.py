import json
import re
import signal
import subprocess
import sys

import openai
import pytest

import realsys
from support.control import until
from support.serving import agree, ask, beside, byte_model, byte_tokenizer
from support.tiny import make_model

USER = [{"role": "user", "content": "a b"}]
NUMBER = {"$defs": {"digit": {"enum": [1, 2]}}, "properties": {"a": {"$ref": "#/$defs/digit"}}, "required": ["a"]}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": NUMBER | {"additionalProperties": False}}},
    {"type": "function", "function": {"name": "wait"}},
]


@pytest.fixture
def api(writer):
    with openai.OpenAI(base_url=f"{writer.url}/v1", api_key="none") as client:
        yield client


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_give_token_ids_and_their_logprobs(api):
    assert [card.id for card in api.models.list()] == [api.models.retrieve("m").id] == ["m"]
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    reply = api.completions.create(model="m", prompt=[[5, 6], [7]], n=2, max_tokens=5, logprobs=0, extra_body=extra)
    assert [choice.prompt_token_ids for choice in reply.choices] == [[5, 6], [5, 6], [7], [7]]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 20)
    for choice in reply.choices:
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
        assert agree(choice.logprobs.token_logprobs, byte_model(), choice.prompt_token_ids, choice.token_ids)


def test_a_streamed_chat_is_the_whole_one(api):
    options = {"model": "m", "messages": USER, "seed": 4, "max_completion_tokens": 30}
    whole = api.chat.completions.create(**options, logprobs=True, top_logprobs=2, extra_body={"return_token_ids": True})
    *chunks, last = api.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, last.usage) == ("assistant", whole.usage)
    assert byte_tokenizer().decode(whole.prompt_token_ids) == "user a b assistant"
    assert {len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content} == {2}


def test_a_tool_is_called_and_its_result_goes_back(api):
    options = {"model": "m", "messages": USER, "tools": TOOLS, "max_tokens": 100}
    choices = api.chat.completions.create(**options, tool_choice="required", n=16, seed=0).choices
    calls = {(x.message.tool_calls[0].function.name, x.message.tool_calls[0].function.arguments) for x in choices}
    assert {("wait", "{}")} < calls <= {("add", '{"a": 1}'), ("add", '{"a": 2}'), ("wait", "{}")}
    with api.chat.completions.stream(**options, tool_choice=TOOLS[0]) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, bool(choice.message.content)) == ("tool_calls", "add", False)
    options["messages"] = [*USER, choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "forty"}]
    prompt = api.chat.completions.create(**options, extra_body={"return_token_ids": True}).prompt_token_ids
    assert re.search('"wait".*<tool_call>.*<tool_response>\nforty', byte_tokenizer().decode(prompt), re.DOTALL)


def test_a_response_format_is_kept(api):
    form = {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": TOOLS[0]["function"]["parameters"] | {"type": "object"}},
    }
    reply = api.chat.completions.create(model="m", messages=USER, response_format=form)
    assert json.loads(reply.choices[0].message.content) in ({"a": 1}, {"a": 2})


def test_trl_s_generate(writer):
    with realsys.TRLClient(writer.url) as client:
        ids = client.generate(["a", "b"], n=2, guided_decoding_regex="[xy]{3}")
        assert [bool(re.fullmatch("[xy]{3}<eos>", text)) for text in byte_tokenizer().batch_decode(ids)] == [True] * 4
        assert len(client.generate(["a"], generation_kwargs={"max_tokens": 3, "ignore_eos": True})[0]) == 3
        with pytest.raises(realsys.RealsysError, match="top_p"):
            client.generate(["a"], top_p=2)


def test_openrlhf_s_generate(server):
    body = {"prompts": ["a b"], "n": 4, "max_tokens": 3, "temperature": 0, "stop": None, "uuids": "x", "label": "{}"}
    (reply,) = server.call("/async_generate", body)
    expected = server.generate(temperature=0, max_new_tokens=3, ignore_eos=False)
    assert (reply["prompt_token_ids"], [x["token_ids"] for x in reply["outputs"]]) == ([5, 6], [expected["output_ids"]])
    assert server.call("/health") == 1


@pytest.mark.parametrize(
    ("pause", "body", "resume", "ending"),
    [
        ("/pause_generation", b"", "/continue_generation", "abort"),
        ("/pause_generation", {"mode": "retract"}, "/continue_generation", "length"),
        ("/pause_generation", {"mode": "in_place"}, "/continue_generation", "length"),
        ("/pause", b"", "/resume", "abort"),
        ("/pause?mode=keep", b"", "/resume", "length"),
        ("/sleep?level=2", b"", "/wake_up", "abort"),
        ("/release_memory_occupation", {}, "/resume_memory_occupation", "length"),
    ],
)
def test_a_pause_holds_new_requests_and_treats_running_ones_by_its_mode(server, pause, body, resume, ending):
    expected = server.generate()["output_ids"]
    server.allow(0)
    running = beside(server.generate)
    server.run_for(4)
    server.call(pause, body)
    server.allow()
    held = beside(server.generate, (5, 6))
    until(lambda: any(not each.output for each in server.engine.waiting))
    assert (server.engine.busy, held.done()) == (False, False)
    server.call(resume, b"")
    assert running.result()["meta_info"]["finish_reason"]["type"] == ending
    assert running.result()["output_ids"] == expected[: 4 if ending == "abort" else 9]
    assert held.result()["output_ids"] == expected


def test_a_pause_may_wait_for_running_requests(server):
    server.allow(0)
    running = beside(server.generate)
    server.run_for(4)
    pausing = beside(server.call, "/pause?mode=wait", b"")
    until(lambda: server.call("/is_paused")["is_paused"])
    assert not pausing.done()
    server.allow()
    assert (pausing.result()["status"], len(running.result()["output_ids"])) == ("paused", 9)


def test_a_waiting_pause_that_is_asked_for_twice_still_lets_running_requests_finish(server):
    server.allow(0)
    running = beside(server.generate)
    server.run_for(4)
    pauses = [beside(server.call, "/pause?mode=wait", b"") for _ in range(2)]
    until(lambda: len(server._server.frontend._jobs) == 2 or any(each.done() for each in pauses))
    server.allow()
    assert [each.result()["status"] for each in pauses] == ["paused"] * 2
    assert server.engine.drained and len(running.result()["output_ids"]) == 9


def test_one_request_is_aborted_by_its_id(server):
    server.allow(0)
    body = {"input_ids": [[5], [6]], "rid": ["a", "ab"], "sampling_params": {"max_new_tokens": 9, "ignore_eos": True}}
    replies = beside(server.call, "/generate", body)
    server.run_for(2, requests=2)
    server.call("/abort_request", {"rid": "a"})
    server.allow()
    assert [len(reply["output_ids"]) for reply in replies.result()] == [2, 9]


def test_the_command_serves_until_sigterm_and_is_found_by_name(tiny_model, tmp_path):
    store = f"file://{tmp_path}"
    argv = [sys.executable, "-m", "realsys", "serve", tiny_model, "--port", "0", "--dtype", "float32"]
    with subprocess.Popen(
        [*argv, "--name-store", store, "--api-key", "k"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            with realsys.make_client("builtin", name_store=store, api_key="k") as client:
                assert client.wait_until_servers_ready(100) == [process.stdout.readline().split()[-1]]
                reply = ask(client)
                assert agree(reply.output_logprobs, make_model(spread=0.05), [5, 6], reply.output_tokens)
                process.send_signal(signal.SIGTERM)
                assert process.wait(30) == 0
                assert client.get_healthy_servers() == []
        finally:
            process.kill()
