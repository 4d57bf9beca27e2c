import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from realsys import RealsysError, TRLClient, make_client
from support.serving import Served, agree, ask, beside, request
from support.tiny import make_model, save_model

NORM = "model.norm.weight"


@contextlib.contextmanager
def sender(transport, server, folder):
    """A function that sends the weights of a seed, perhaps with a fault."""

    def tensors(seed, fault):
        found = {name: tensor.detach() for name, tensor in make_model(seed=seed).named_parameters()}
        if fault == "truncated":
            found[NORM] = found[NORM][:-1]
        return {name: tensor for name, tensor in found.items() if fault != "missing" or name != NORM}

    def from_disk(seed, fault=None):
        path = Path(save_model(folder / str(seed), seed=seed), "model.safetensors")
        if fault == "missing":
            save_file({name: each.clone() for name, each in load_file(path).items() if name != NORM}, path)
        if fault == "truncated":
            os.truncate(path, path.stat().st_size // 2)
        asyncio.run(client.aupdate_weights_from_disk(path.parent))

    def over_group(seed, fault=None):
        asyncio.run(client.aupdate_weights_from_distributed(tensors(seed, fault), bucket_bytes=20_000))

    backend, _, way = transport.partition(" ")
    with TRLClient(server.url) if backend == "trl" else make_client(backend, server.url, timeout=30) as client:
        if backend == "trl":
            client.init_communicator()
            yield lambda seed, fault=None: client.update_model_params(tensors(seed, fault))
        else:
            yield from_disk if way == "disk" else over_group


TRANSPORTS = ["builtin disk", "sglang disk", "vllm disk", "builtin group", "sglang group", "trl"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_of_five_updates_the_two_bad_ones_are_refused(server, transport, tmp_path):
    assert server.serves(make_model())
    with sender(transport, server, tmp_path) as send:
        # TRL's protocol may send any part of a model, so there a missing tensor is no fault.
        faults = [None, "truncated", None, "truncated" if transport == "trl" else "missing", None]
        for seed, fault in enumerate(faults, 1):
            with pytest.raises(RealsysError, match=r"norm|read") if fault else contextlib.nullcontext():
                send(seed, fault)
            assert server.serves(make_model(seed=seed - bool(fault)))
    assert server.engine.version == 3


def test_one_named_tensor_is_an_update(server):
    model = make_model()
    model.model.norm.weight.data *= 2
    with TRLClient(server.url) as client:
        client.init_communicator("cpu")
        client.update_named_param(NORM, model.model.norm.weight)
        assert server.serves(model)
        with pytest.raises(RealsysError, match="not finite"):
            client.update_named_param(NORM, torch.full((32,), torch.nan))
        client.close_communicator()
        with pytest.raises(RealsysError, match="init_communicator"):
            client.update_model_params(model)
    assert server.serves(model)


@pytest.mark.parametrize("order", list(itertools.permutations(["pause", "update", "resume"])), ids="-".join)
def test_pause_update_and_resume_in_any_order_lose_no_request(server, order, tmp_path):
    calls = {"pause": ("/pause_generation", {}), "resume": ("/continue_generation", {})}
    calls["update"] = ("/update_weights_from_disk", {"model_path": save_model(tmp_path, seed=1)})
    with make_client("sglang", server.url) as client:
        server.allow(0)
        asked = [beside(ask, client, 40, seed=seed) for seed in range(8)]
        server.run_for(4, requests=8)
        for name in (*order, "resume"):
            server.call(*calls[name])
        server.allow()
        assert [each.result(30).output_versions for each in asked] == [[0] * 4 + [1] * 36] * 8


@pytest.mark.parametrize(
    "transport", ["builtin group", pytest.param("sglang group", marks=pytest.mark.slow), "vllm disk"]
)
def test_under_thirty_updates_each_request_completes_once(transport, tmp_path):
    async def load(client):
        replies = []
        while not sending.done():
            replies += await asyncio.gather(*(client.agenerate(request(24, seed=None)) for _ in range(4)))
        return replies

    def update(client):
        for version in range(1, 31):
            if transport.endswith("disk"):
                asyncio.run(client.aupdate_weights_from_disk(folders[version % 2]))
            else:
                asyncio.run(client.aupdate_weights_from_distributed(models[version % 2]))
            ask(client, 2)  # the others get a few tokens too

    models = [make_model(seed=seed) for seed in (0, 1)]
    folders = [save_model(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    with Served(engine={"recompute_kv": True}) as server, make_client(transport.split()[0], server.url) as client:
        sending = beside(update, client)
        replies = asyncio.run(load(client))
        sending.result()
        assert server.engine.version == 30
    assert any(len(set(reply.output_versions)) > 1 for reply in replies)
    for reply in replies:  # the version on each token reproduces its log-probability
        ids, start = reply.output_tokens, 0
        assert len(ids) == 24
        for version, run in itertools.groupby(reply.output_versions):
            end = start + len(list(run))
            assert agree(reply.output_logprobs[start:end], models[version % 2], [5, 6, *ids[:start]], ids[start:end])
            start = end


DYING_TRAINER = """
import asyncio, os, sys
import realsys, realsys.weights.transports.process_group as group
from support import tiny

def send(self, tensors, rank, sent=[], send=group.WeightUpdateGroup.send):
    if len(sent) == 3:
        os.kill(os.getpid(), 9)
    sent.append(send(self, tensors, rank))

group.WeightUpdateGroup.send, (_, backend, url), model = send, sys.argv, tiny.make_model(seed=9)
if backend == "trl":
    (client := realsys.TRLClient(url)).init_communicator()
    client.update_model_params(model)
asyncio.run(realsys.make_client(backend, url).aupdate_weights_from_distributed(model, bucket_bytes=20_000))
"""


@pytest.mark.parametrize("transport", ["builtin group", "trl"])
def test_a_partial_update_is_never_served_and_the_next_trainer_attaches(server, transport):
    argv = [sys.executable, "-c", DYING_TRAINER, transport.split()[0], server.url]
    assert subprocess.run(argv, cwd=Path(__file__).parents[1], timeout=100).returncode == -9
    assert server.serves(make_model())
    with sender(transport, server, None) as send:
        send(1)
    assert server.serves(make_model(seed=1))


def test_a_server_that_misses_a_version_is_out_of_rotation_until_the_next():
    def update(seed):
        return asyncio.run(client.aupdate_weights_from_distributed(make_model(seed=seed)))

    with Served() as first, Served() as second, make_client("builtin", [first.url, second.url]) as client:
        asyncio.run(client.ainit_weight_update_group("gloo"))
        assert (update(1), second.serves(make_model(seed=1))) == (1, True)
        first.close()
        assert update(2) == 2
        with Served(port=int(first.url.rpartition(":")[2])) as again:
            assert client.get_healthy_servers() == [second.url]
            assert (set(ask(client).output_versions), again.engine.generated) == ({2}, 0)
            assert (update(3), again.serves(make_model(seed=3))) == (3, True)
            assert len(client.get_healthy_servers()) == 2


def test_tokens_from_a_silently_restarted_server_are_refused(tmp_path):
    with Served() as server, make_client("builtin", server.url, timeout=1) as client:
        asyncio.run(client.aupdate_weights_from_distributed(make_model(seed=1)))
        server.close()
        with Served(port=int(server.url.rpartition(":")[2])):
            with pytest.raises(RealsysError, match=r"send the.* again"):
                ask(client)
            asyncio.run(client.aupdate_weights_from_distributed(make_model(seed=1)))
            assert set(ask(client).output_versions) == {2}


def test_a_server_without_room_for_an_update_refuses_it_at_once(tmp_path):
    with Served(update_refusal="it has no room") as server, make_client("builtin", server.url) as client:
        with pytest.raises(RealsysError, match="no room"):
            asyncio.run(client.aupdate_weights_from_disk(save_model(tmp_path, seed=1)))
        group = {
            "master_address": "127.0.0.1",
            "master_port": int(server.url.rpartition(":")[2]),
            "rank_offset": 1,
            "world_size": 2,
            "backend": "gloo",
        }
        assert "no room" in server.refusal("/init_weights_update_group", group)[1]
        assert server.serves(make_model())
