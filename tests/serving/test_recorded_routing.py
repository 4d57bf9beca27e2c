"""The experts that the server records for each token, against those of plain transformers."""

import asyncio
import contextlib
import random

import pytest
import torch

from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.clients.messages import LLMRequest
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.rollout.episode import Episode, Sample
from realsys.rollout.episode_engine import EpisodeEngine
from realsys.rollout.group import run_group
from realsys.rollout.routing import RoutingLog
from realsys.serving.api import sglang
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from support.experts import expert_families, plain_routing, unpacked
from support.families import make_family
from support.serving import Served
from support.simulated_cuda import real_or_simulated
from support.tiny import WORDS, write_task

PROMPT = random.Random(0).choices(range(2, len(WORDS)), k=37)


def run(engine, *sequences):
    engine.waiting.extend(sequences)
    while engine.busy:
        engine.step()
    return sequences


def recorded(sequence, layers=2):
    return unpacked(torch.cat([part.wait() for part in sequence.routing]).tolist(), layers)


def check_crowd(name, device=None):
    """A group on one prompt, prefill in chunks, preemption, and a second turn from the prefix cache."""
    engine = Engine(make_family(name), device=device, kv_cache_tokens=80, max_running=4)
    engine.prefill_tokens = 20
    sequences = run(engine, *(Sequence(PROMPT, n, seed=n, routing_from=0) for n in (14, 1, 13, 15)))
    sequences += run(engine, turn := Sequence(PROMPT + sequences[-1].output + [5], 2, seed=0, routing_from=3))
    assert not engine.batched or (engine.preempted and turn.cached_tokens)
    return engine, sequences


def assert_plain(name, sequences):
    model = make_family(name)
    for each in sequences:
        expected = plain_routing(model, each.prompt + each.output[:-1])[each.routing_from :]
        assert torch.equal(recorded(each, expected.shape[1]), expected)


@pytest.mark.parametrize("name", expert_families("qwen3_next", "jamba"))
def test_each_token_s_experts_are_recorded(name):
    assert_plain(name, check_crowd(name)[1])


def test_they_are_recorded_inside_cuda_graphs():
    with real_or_simulated() as device:
        engine, sequences = check_crowd("qwen3_moe", device)
        assert engine.graphs.enabled
        assert_plain("qwen3_moe", sequences)


def test_a_token_keeps_its_experts_when_newer_weights_compute_it_again():
    old, new = make_family("qwen3_moe"), make_family("qwen3_moe", seed=1)
    engine = Engine(make_family("qwen3_moe"), kv_cache_tokens=128, recompute_kv=True)
    engine.submit(sequence := Sequence(PROMPT, 9, seed=0, routing_from=0))
    while len(sequence.output) < 4:
        engine.step()
    engine.swap({name: each.detach() for name, each in new.named_parameters()}, 1)
    run(engine)
    ids, edge = PROMPT + sequence.output[:-1], len(PROMPT) + 3  # this position predicts the first token of version 1
    assert torch.equal(recorded(sequence), torch.cat([plain_routing(old, ids)[:edge], plain_routing(new, ids)[edge:]]))


def test_more_than_256_experts_take_two_bytes():
    config = make_family("qwen3_moe").config
    config.num_experts, config.moe_intermediate_size = 400, 4
    model = type(make_family("qwen3_moe"))(config).eval()
    expected = plain_routing(model, PROMPT)
    (sequence,) = run(Engine(model, kv_cache_tokens=64), Sequence(PROMPT, 1, routing_from=0))
    assert expected.max() > 255 and torch.equal(recorded(sequence), expected)


def test_an_episode_s_samples_get_their_routing_through_turns_and_an_abort(tmp_path, monkeypatch):
    monkeypatch.setattr(sglang, "_ROUTING_TOKENS", 16)
    config, asked = load_config(write_task(tmp_path, "model", sampling={"ignore_eos": True})), []
    body = BuiltinServer._body
    monkeypatch.setattr(BuiltinServer, "_body", lambda *args: asked.append(body(*args)) or asked[-1])

    class TwoTurns:
        async def arun_episode(self, engine, row):
            first = await engine.agenerate(LLMRequest("", PROMPT, engine.gconfig))
            second = await engine.agenerate(LLMRequest("", [*PROMPT, *first.output_tokens, 7, 8], engine.gconfig))
            edited = Sample.from_response(first)
            edited.output_ids[2] = (edited.output_ids[2] + 1) % len(WORDS)
            return Episode([Sample.from_response(first), Sample.from_response(second), edited], 1.0)

    def abort_the_first_answer():
        served.run_for(3)
        served.call("/abort_request", {"abort_all": True})
        served.allow()

    async def sample():
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((connections := Connections(None)).close)
            server = BuiltinServer(served.url, connections, 60)
            engine = EpisodeEngine(config, None, lambda *_: asyncio.sleep(0, server), config.sampling, "", routed=True)
            return await asyncio.gather(
                run_group(TwoTurns(), None, {}, [engine]), asyncio.to_thread(abort_the_first_answer)
            )

    with Served(make_family("qwen3_moe"), engine={"kv_cache_tokens": 128}) as served:
        served.allow(0)
        (episode,) = asyncio.run(sample())[0].episodes
    assert [each["routing_from"] for each in asked] == [0, len(PROMPT) + 2, len(PROMPT) + 5]  # no row is sent twice
    for each, known in zip(episode.samples, (None, None, len(PROMPT) + 2), strict=True):
        expected = plain_routing(make_family("qwen3_moe"), each.prompt_ids + each.output_ids[:-1])[:known]
        assert torch.equal(unpacked(each.routing, 2), expected)


def test_the_same_ids_with_other_images_have_other_routing():
    log = RoutingLog()
    for image in "ab":
        assert log.inherited([1, 2, 3, 4], [image]) == []
        log.add([1, 2, 3], [image], [image.encode()] * 2)
    assert [log.of_sample([1, 2, 3], [image]) for image in "abc"] == [[b"a", b"a"], [b"b", b"b"], []]


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_replay_is_refused_for_an_external_server_and_is_not_its_default(tmp_path, backend):
    path = write_task(tmp_path, "model", server={"backend": backend})
    assert not load_config(path).replays_routing and load_config(path, ["server.backend=builtin"]).replays_routing
    with pytest.raises(ConfigError, match="routing_replay needs the built-in server"):
        load_config(path, ["trainer.routing_replay=true"])
