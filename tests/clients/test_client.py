import asyncio
import contextlib
import re
import socket

import pytest

import realsys
from realsys import RealsysError, make_client
from support.control import refusing_port, until
from support.old_sglang import RELEASES, MockSGLang
from support.serving import Served, agree, ask, beside, byte_model, byte_tokenizer, request
from support.tiny import make_model, save_model

BACKENDS = ("builtin", "sglang", "vllm")


@pytest.mark.parametrize("backend", BACKENDS)
def test_three_interruptions_leave_exactly_the_budget(server, backend):
    with make_client(backend, server.url.removeprefix("http://")) as client:
        whole = ask(client, temperature=0.7)
        server.allow(0)
        asked = beside(ask, client, temperature=0.7)
        for _ in range(3):
            server.run_for(5)
            server.call("/abort_request", {"abort_all": True})
        server.allow()
        reply = asked.result()
    assert (len(reply.output_tokens), reply.output_versions, reply.stop_reason) == (32, [0] * 32, "length")
    assert agree(reply.output_logprobs, make_model(), [5, 6], reply.output_tokens, 0.7)
    assert reply.output_tokens == whole.output_tokens or backend != "builtin"
    assert 0 < reply.ttft < reply.latency


@pytest.mark.parametrize("backend", BACKENDS)
def test_guidance_outlasts_an_interruption(backend):
    with Served(byte_model(), byte_tokenizer()) as server, make_client(backend, server.url) as client:
        server.allow(0)
        asked = beside(ask, client, regex="abcdef[0-9]{3}", ignore_eos=False)
        server.run_for(4)
        server.call("/abort_request", {"abort_all": True})
        server.allow()
        assert re.fullmatch("abcdef[0-9]{3}<eos>", byte_tokenizer().decode(asked.result().output_tokens))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_answer_that_fills_the_context_ends_as_length(server, backend):
    with make_client(backend, server.url) as client:
        reply = ask(client, 500)
    assert (len(reply.output_tokens), reply.stop_reason) == (126, "length")


def test_a_request_moves_on_with_its_tokens_when_its_server_dies():
    with Served() as first, Served() as second, make_client("builtin", [first.url, second.url]) as client:
        expected = ask(client).output_tokens
        first.allow(0)
        asked = beside(ask, client)
        first.run_for(16)
        assert client.select_server() == second.url
        first.close()
        assert asked.result().output_tokens == expected
        assert second.engine.generated < 32
        assert client.get_healthy_servers() == [second.url]


def test_dead_and_frozen_servers_are_passed_over(server):
    with refusing_port() as dead, socket.create_server(("127.0.0.1", 0)) as frozen:
        addresses = [f"127.0.0.1:{port}" for port in (dead, frozen.getsockname()[1])]
        with make_client("builtin", [*addresses, server.url], timeout=9) as client:
            assert len(ask(client).output_tokens) == 32
            with pytest.raises(TimeoutError, match=str(dead)):
                client.wait_until_servers_ready(0.3)


def test_load_is_balanced_and_later_turns_stay_on_their_server():
    async def turns(client, rid):
        for _ in range(3):
            await client.agenerate(realsys.LLMRequest(rid, [5, 6], request(1 + len(rid)).gconfig))

    async def both(client):
        await asyncio.gather(turns(client, "a"), turns(client, "b" * 40))

    with Served() as first, Served() as second, make_client("builtin", [first.url, second.url]) as client:
        client.wait_until_servers_ready()
        asyncio.run(both(client))
        assert (first.engine.generated, second.engine.generated) == (6, 123)


@pytest.mark.parametrize("fault", ["stalled", "refusing"])
def test_a_request_without_progress_times_out(server, fault):
    with make_client("builtin", server.url, timeout=0.5) as client:
        server.allow(0)
        if fault == "refusing":
            server.engine.version = None
        with pytest.raises(RealsysError, match=r"no token came for 0\.5 s"):
            ask(client)


def test_the_timeout_is_suspended_during_a_pause(server):
    server.call("/pause_generation", {})
    with make_client("builtin", server.url, timeout=2.5) as client:
        asked = beside(ask, client)
        with pytest.raises(TimeoutError):
            asked.result(3.5)
        server.call("/continue_generation", {})
        assert len(asked.result().output_tokens) == 32


def test_a_cancelled_request_frees_its_slot(server):
    server.allow(3)
    with make_client("builtin", server.url) as client:
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(client.agenerate(request()), 0.5))
        until(lambda: server.engine.generated == 3 and not server.engine.running)


def test_a_refused_request_is_not_retried(server):
    with MockSGLang("0.5.10", server.url) as mock, make_client("sglang", mock.url) as client:
        mock.script = [{"type": "abort", "status_code": 400, "message": "a bad image"}]
        with pytest.raises(RealsysError, match="a bad image"):
            ask(client)
        assert mock.asked.count("/generate") == 1
    with make_client("vllm", server.url) as client, pytest.raises(RealsysError, match="top_p"):
        ask(client, top_p=0.9)
    with (
        Served(key="k") as guarded,
        make_client("builtin", guarded.url) as client,
        pytest.raises(RealsysError, match="401"),
    ):
        ask(client)


def test_an_early_length_ends_a_request_and_endless_aborts_end_by_the_deadline(server):
    with MockSGLang("0.4.9", server.url) as mock, make_client("sglang", mock.url, timeout=1) as client:
        mock.script = [{"type": "length", "length": 0}]
        assert (ask(client, seed=None).stop_reason, mock.asked.count("/generate")) == ("length", 1)
        mock.script = [{"type": "abort", "message": "Abort before prefill"}] * 1000
        with pytest.raises(RealsysError, match="no token came for 1 s"):
            ask(client, seed=None)
        assert len(mock.script) > 980


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_of_sglang_generates_through_both_kinds_of_update(release, tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Served())
        mock = stack.enter_context(MockSGLang(release, server.url, "admin"))
        client = stack.enter_context(make_client("sglang", mock.url, api_key="admin"))
        mock.script = [{"type": "abort", "message": "Abort in waiting queue"}]
        server.allow(0)
        asked = beside(ask, client, 500, seed=None)
        updates = [client.aupdate_weights_from_disk(save_model(tmp_path, seed=1))]
        updates.append(client.aupdate_weights_from_distributed(make_model(seed=2), bucket_bytes=20_000))
        for update in updates:
            server.run_for(20)
            asyncio.run(update)
        server.allow()
        reply = asked.result()
    ids, versions = reply.output_tokens, reply.output_versions
    assert (len(ids), sorted(versions), set(versions)) == (125, versions, {0, 1, 2})
    for version in range(3):
        start, end = versions.index(version), versions.index(version) + versions.count(version)
        assert agree(reply.output_logprobs[start:end], make_model(seed=version), [5, 6, *ids[:start]], ids[start:end])


@pytest.mark.parametrize("release", RELEASES)
def test_an_sglang_that_a_dead_trainer_left_paused_takes_the_next_one_s_weights(server, release):
    with MockSGLang(release, server.url, "k") as mock, make_client("sglang", mock.url, api_key="k") as client:
        mock.paused = True
        asyncio.run(client.aupdate_weights_from_distributed(make_model(seed=1)))
        assert client.get_healthy_servers() == [mock.url]
    assert server.serves(make_model(seed=1))


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: make_client("slang", "a:1"), "did you mean 'sglang'"),
        (lambda: make_client("vllm"), "addresses or name_store"),
        (lambda: make_client("vllm", "ftp://127.0.0.1"), "host:port"),
        (lambda: make_client("vllm", "127.0.0.1:port"), "host:port"),
        (lambda: realsys.LLMRequest("r", "text"), "input_ids"),
        (lambda: realsys.LLMRequest("r", [1], {"max_tokens": 3}), "max_new_tokens"),
    ],
)
def test_a_mistake_gives_a_clear_error(call, word):
    with pytest.raises(ValueError, match=word):
        call()
