"""Where SGLang or vLLM lacks a feature, the client works around it or raises, and never returns wrong data."""

import asyncio
import contextlib
import json
import time

import pytest

from realsys import RealsysError, make_client
from realsys.clients import vllm
from realsys.clients.connection import Connections
from realsys.clients.llm_client import BACKENDS
from realsys.serving.api.answers import DONE, encode, event_stream
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends.proxy import GenerateProxy
from support.serving import Served, ask, beside
from support.tiny import make_model, make_tokenizer, save_model


@contextlib.contextmanager
def mock_vllm(config, errors=()):
    """Answers one token. `config` is its `vllm_config`, which the test may change; None for no `/server_info`.

    Its first streams carry an error instead, one for each status in `errors`.
    """
    errors = list(errors)

    async def answer(request):
        if request.path == "/v1/models":
            return {"data": [{"max_model_len": 128, "created": int(time.time())}]}
        if request.path != "/v1/completions":
            return {"vllm_config": config} if config else {}
        assert (await request.json())["skip_special_tokens"] is False  # or it would miss a special stop string
        await (response := event_stream()).prepare(request)
        choice = {"token_ids": [7], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "stop"}
        event = {"error": {"message": "no engine", "code": errors.pop(0)}} if errors else {"choices": [choice]}
        await response.write_eof(encode([event]) + DONE)
        return response

    with contextlib.closing(HttpServer(bind("127.0.0.1", 0, None), None)) as http:
        http.start({"GET POST /{path:.*}": answer})
        with make_client("vllm", http.url, timeout=0.5) as client:
            yield client


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untied")
    save_model(folder, "qwen2", seed=1)
    assert not json.loads((folder / "config.json").read_text()).get("tie_word_embeddings")
    return folder


@pytest.mark.parametrize(
    ("mode", "settings", "accepted"),
    [
        ("processed_logprobs", {"temperature": 0.7}, True),
        ("raw_logprobs", {}, True),
        (None, {}, True),
        (None, {"temperature": 0.7}, False),
        ("raw_logprobs", {"repetition_penalty": 1.2}, False),
        ("raw_logits", {}, False),
    ],
)
def test_vllms_log_probabilities_are_taken_only_where_they_are_the_samplers(mode, settings, accepted):
    outcome = contextlib.nullcontext() if accepted else pytest.raises(RealsysError, match="processed_logprobs")
    with mock_vllm(mode and {"model_config": {"logprobs_mode": mode}}) as client, outcome:
        assert ask(client, **settings).output_tokens == [7]


def test_an_error_within_a_stream_is_tried_again_only_if_it_is_the_servers():
    with mock_vllm(None, errors=[500, 503]) as client:
        assert ask(client).output_tokens == [7]
    with mock_vllm(None, errors=[400]) as client, pytest.raises(RealsysError, match="no engine"):
        ask(client)


@pytest.mark.parametrize(
    ("device", "architecture", "accepted"), [("cuda", "llama", True), ("cpu", "llama", False), ("cpu", "capped", True)]
)
def test_tied_weights_are_refused_only_where_vllm_would_keep_its_old_head(tmp_path, device, architecture, accepted):
    outcome = contextlib.nullcontext() if accepted else pytest.raises(RealsysError, match="tied embeddings")
    with mock_vllm({"device_config": {"device_type": device}}) as client, outcome:
        assert asyncio.run(client.aupdate_weights_from_disk(save_model(tmp_path, architecture))) == 1


def test_a_restart_of_vllm_is_noticed_and_its_second_api_process_is_no_restart(untied, monkeypatch):
    monkeypatch.setattr(vllm, "RESTART_SECONDS", 0)
    with mock_vllm(config := {"instance_id": str(time.time_ns() - 60 * 10**9)}) as client:
        asyncio.run(client.aupdate_weights_from_disk(untied))
        config["instance_id"] = str(time.time_ns() - 50 * 10**9)
        assert ask(client).output_versions == [1]
        config["instance_id"] = str(time.time_ns())
        with pytest.raises(RealsysError, match=r"send the.* again"):
            ask(client)
        asyncio.run(client.aupdate_weights_from_disk(untied))
        assert ask(client).output_versions == [2]


@contextlib.contextmanager
def relayed(backend, url, tokenizer):
    """A client that is set up like a rollout worker's."""
    http, connections = HttpServer(bind("127.0.0.1", 0, None), None), Connections(None)
    try:
        relay = GenerateProxy(BACKENDS[backend](url, connections, 60), tokenizer, pytest.fail)
        relay.serving = True

        async def nothing(request):
            return {}

        http.start({"POST /generate": relay.generate, "GET /health": nothing})
        with make_client("builtin", http.url) as client:
            yield client
    finally:
        http.close(connections.close)


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_stop_string_that_spans_an_interruption_ends_the_answer(backend, in_a_run):
    tokenizer = make_tokenizer()
    with (
        Served(make_model(), tokenizer) as server,
        relayed(backend, server.url, tokenizer) if in_a_run else make_client(backend, server.url) as client,
    ):
        greedy = ask(client, temperature=0).output_tokens
        stop = tokenizer.decode(greedy[:7])
        server.allow(0)
        asked = beside(ask, client, temperature=0, stop=[stop])
        server.run_for(4)
        server.call("/abort_request", {"abort_all": True})
        server.allow()
        reply = asked.result()
    assert (reply.output_tokens, reply.stop_reason, len(reply.output_logprobs)) == (greedy[:7], "stop", 7)
