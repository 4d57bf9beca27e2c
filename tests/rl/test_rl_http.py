import asyncio
import contextlib
import json
import threading
import urllib.error
import urllib.request

import pytest

from control_support import refusing_port, until
from realsys.clients.builtin import BuiltinClient, Place
from realsys.clients.messages import GenerationFailed, LLMRequest
from realsys.runs.config import Sampling
from realsys.serving import sglang
from realsys.serving.engine import Engine
from realsys.serving.frontend import Frontend
from tiny import make_model, make_tokenizer, plain_logprobs


@contextlib.contextmanager
def serving():
    """A server whose engine makes no more steps than `allowed` says."""
    engine, bell, closing = Engine(make_model()), threading.Event(), threading.Event()
    frontend = Frontend(engine, make_tokenizer(), bell.set)
    frontend.allowed = 1 << 30

    def step():
        while not closing.is_set():
            if engine.busy and frontend.allowed:
                frontend.allowed -= 1
                frontend.announce(engine.step())
            elif bell.wait(0.02):
                bell.clear()

    frontend.url = frontend.start(sglang.routes(frontend), "127.0.0.1", "token")
    (thread := threading.Thread(target=step)).start()
    try:
        yield frontend
    finally:
        closing.set()
        thread.join()
        frontend.close()


@pytest.fixture
def server():
    with serving() as frontend:
        yield frontend


def post(server, body, token="token"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"{server.url}/generate", data, {"Authorization": f"Bearer {token}"})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)


async def generate(route, tokens=32, timeout=30):
    client = BuiltinClient("token", timeout)
    try:
        return await client.generate(
            LLMRequest("r", [5, 6], Sampling(max_new_tokens=tokens, ignore_eos=True)), 3, route
        )
    finally:
        await client.close()


def always(url):
    async def route(failed):
        return Place(url, 128)

    return route


BODY = {
    "input_ids": [5, 6],
    "sampling_params": {"max_new_tokens": 9, "ignore_eos": True, "sampling_seed": 1},
    "return_logprob": True,
}


def test_whole_and_streamed_answers_agree_with_each_other_and_with_transformers(server):
    whole = json.load(post(server, BODY))
    *events, done = [line[6:] for line in post(server, BODY | {"stream": True}) if line.startswith(b"data: ")]
    last = json.loads(events[-1])
    assert (done, last["output_ids"], last["text"]) == (b"[DONE]\n", whole["output_ids"], whole["text"])
    assert whole["meta_info"]["finish_reason"] == {"type": "length", "length": 9}
    logprobs, ids, _ = zip(*whole["meta_info"]["output_token_logprobs"], strict=True)
    assert list(logprobs) == pytest.approx(plain_logprobs(make_model(), [5, 6], list(ids)).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("body", "token", "status", "word"),
    [
        (BODY, "another", 401, "token"),
        (b"{", "token", 400, "JSON"),
        (BODY | {"input_ids": [999]}, "token", 400, "input_ids"),
        (BODY | {"input_ids": [5] * 125}, "token", 400, "context"),
        (BODY | {"sampling_params": {"temperature": -1}}, "token", 400, "temperature"),
        (BODY | {"sampling_params": {"mirostat": 1}}, "token", 400, "mirostat"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, body, token, status, word):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        post(server, body, token)
    assert refusal.value.code == status
    assert word in refusal.value.read().decode()
    assert len(json.load(post(server, BODY))["output_ids"]) == 9


def test_a_client_that_leaves_frees_its_place(server):
    server.allowed = 3
    with post(server, BODY | {"stream": True, "sampling_params": {"max_new_tokens": 100, "ignore_eos": True}}):
        (sequence,) = until(lambda: server.engine.running)
    until(lambda: sequence.cancelled)
    server.allowed = 100
    until(lambda: not server.engine.busy)
    assert sequence.finish == "abort"


def test_three_interruptions_change_nothing(server):
    expected = asyncio.run(generate(always(server.url)))
    prompts = []

    def interrupt():
        for _ in range(3):
            until(lambda: not server.allowed and server.engine.running and len(server.engine.running[0].output) == 8)
            prompts.append(len(server.engine.running[0].prompt))
            server.engine.running[0].cancelled = True
            server.allowed = 9
        until(lambda: not server.engine.busy and not server.allowed)

    server.allowed = 8
    (thread := threading.Thread(target=interrupt)).start()
    found = asyncio.run(generate(always(server.url)))
    thread.join()
    assert prompts == [2, 10, 18]
    assert (found.output_tokens, found.output_versions, found.stop_reason) == (
        expected.output_tokens,
        [0] * 32,
        "length",
    )
    assert found.output_logprobs == pytest.approx(expected.output_logprobs, abs=1e-4)


def test_a_request_moves_to_another_server(server):
    async def route(failed):
        return Place(server.url if failed else f"http://127.0.0.1:{port}", 128)

    with refusing_port() as port:
        assert len(asyncio.run(generate(route)).output_tokens) == 32


def test_an_answer_that_fills_the_context_ends_as_length(server):
    found = asyncio.run(generate(always(server.url), tokens=500))
    assert (len(found.output_tokens), found.stop_reason) == (126, "length")


@pytest.mark.parametrize("fault", ["stalled", "refusing"])
def test_a_request_that_gets_nowhere_ends_by_its_deadline(server, fault):
    server.allowed = 0
    if fault == "refusing":
        server.engine.version = None
    with pytest.raises(GenerationFailed, match=r"rollout\.timeout"):
        asyncio.run(generate(always(server.url), timeout=0.3))
