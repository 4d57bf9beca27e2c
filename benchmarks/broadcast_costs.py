"""What a broadcast to vLLM or SGLang costs this CPU, and so what updating Qwen2.5-32B would take on a cluster.

Nothing is sent over NCCL: the links, the GPUs and the servers' own work are stated below.
"""

import asyncio
import functools
import math
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from aiohttp import web

from harness import print_table
from realsys.clients.connection import Connections
from realsys.clients.vllm import VLLMServer
from realsys.models.stored import StoredTensors
from realsys.protocol import Announcement
from realsys.weights import buckets
from realsys.weights.shards import BLOCK_BYTES, LocalShard

NARROWING = 64  # of every dimension of the measured model, which has all the tensors and buckets of the real one

# Stated, not measured: hosts of eight H100s, each with a 400 Gb/s link of which NCCL gets 80%.
LINK_BYTES_A_SECOND, GPUS_A_HOST, RING_HOP_SECONDS = 40e9, 8, 20e-6
DEVICE_BYTES_A_SECOND, LAUNCH_SECONDS = 3000e9, 10e-6
# A server's own work: to pass a request to its ranks, to load a tensor, and to pause, finish and score the probe.
SERVER_REQUEST_SECONDS, SERVER_TENSOR_SECONDS, SERVER_UPDATE_SECONDS = 5e-3, 0.2e-3, 1.0


@functools.cache
def narrow_model() -> tuple[Any, StoredTensors]:
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "vocab_size": 152064}
    sizes = {name: size // NARROWING for name, size in sizes.items()}
    config = transformers.Qwen2Config(**sizes, num_hidden_layers=64, num_attention_heads=10, num_key_value_heads=2)
    model = transformers.Qwen2ForCausalLM(config).bfloat16()
    with tempfile.TemporaryDirectory() as folder:
        transformers.logging.disable_progress_bar()
        model.save_pretrained(folder)
        return model, StoredTensors(Path(folder))


def broadcast_costs(ranks: int) -> dict[str, float]:
    """CPU seconds of one update, in the real code of a rank and of a server's worker."""
    model, stored = narrow_model()
    shard = LocalShard(dict(model.named_parameters()), None, 0, ranks)
    with mock.patch.object(buckets, "BUCKET_BYTES", buckets.BUCKET_BYTES // NARROWING**2):
        plan = buckets.Buckets(model, shard.layout, stored)
    gatherer, times = plan.gatherer(torch.device("cpu"), fills=True), []
    with mock.patch.object(buckets, "_all_gather", lambda *args: None):
        for _ in range(3):
            began = time.process_time()
            for number, bucket in enumerate(plan.buckets):
                gatherer.gather(bucket, shard)
                gatherer.fill(bucket, number, uniform=False)
            times.append(time.process_time() - began)
    return {
        "bytes": sum(each.nbytes * NARROWING**each.ndim for each in model.parameters()),
        "buckets": len(plan.announcements),
        "tensors": sum(len(each["names"]) for each in plan.announcements),
        "rank": min(times),
        "worker": asyncio.run(_announcing_seconds(plan.announcements)),
    }


async def _announcing_seconds(announcements: list[Announcement]) -> float:
    """Both ends of the requests, with a server that only parses them."""

    async def answer(request: web.Request) -> web.Response:
        await request.json()
        return web.json_response({})

    (app := web.Application()).router.add_post("/{route}", answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server = VLLMServer(f"http://127.0.0.1:{runner.addresses[0][1]}", connections := Connections(None), 60)
    began = time.process_time()
    await server.receive_buckets(announcements, 1, 60)
    seconds = time.process_time() - began
    await connections.close()
    await runner.cleanup()
    return seconds


def project_broadcast(ranks: int, servers: int, costs: dict[str, float], manager: float = 1e-3) -> dict[str, float]:
    """Seconds from a step's end until all servers hold its version, if no pass of the next step is in the way.

    `manager` is the seconds that each server costs the manager, and again the first rank.
    """
    size, count, tensors = costs["bytes"], costs["buckets"], costs["tensors"]
    # A rank casts, copies and digests its shard on its GPU.
    copying = (16 * size / DEVICE_BYTES_A_SECOND + 20 * LAUNCH_SECONDS * size / BLOCK_BYTES) / ranks
    copying += 2 * LAUNCH_SECONDS * tensors
    # The all-gather's rings use all of a host's links, so each carries a part of the model.
    ring = size / GPUS_A_HOST / LINK_BYTES_A_SECOND
    gathering = ring + count * ranks * RING_HOP_SECONDS + 4 * size / DEVICE_BYTES_A_SECOND
    gathering += costs["rank"] + 3 * LAUNCH_SECONDS * tensors
    # A rank's servers share its link with each other and with the ring. A server takes one bucket at a time.
    link = math.ceil(servers / ranks) * size / LINK_BYTES_A_SECOND + ring
    loading = costs["worker"] + count * SERVER_REQUEST_SECONDS + tensors * SERVER_TENSOR_SECONDS
    loading += 2 * size / DEVICE_BYTES_A_SECOND
    sending = max(gathering, link + loading) + gathering / count
    return {
        "The ranks gather a version": gathering,
        "Meanwhile, each sends it to its servers": link,
        "  which load it between buckets": loading,
        "Update of vLLM or SGLang on one GPU each": copying + 2 * servers * manager + sending + SERVER_UPDATE_SECONDS,
    }


def main() -> None:
    torch.set_num_threads(1)
    columns = {}
    for gpus in (64, 1024):
        costs = broadcast_costs(ranks := gpus // 4)
        print(f"measured, {ranks} ranks: " + "; ".join(f"{name} {value:.3g}" for name, value in costs.items()))
        columns[f"{gpus:,} GPUs"] = project_broadcast(ranks, gpus - ranks, costs)
    print("\nProjected seconds, with a quarter of the GPUs training:")
    print_table(columns)


if __name__ == "__main__":
    main()
