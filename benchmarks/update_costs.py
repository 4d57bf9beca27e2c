"""What each stage of an update of built-in servers costs on this CPU, and from that what one would take on a cluster.

`scaling.py` prints it, and its docstring has the method and the assumptions.
"""

import contextlib
import math
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch

from realsys.control.security import Secret
from realsys.dispatch.broadcast_tree import FAN_OUT
from realsys.weights import shards
from realsys.weights.assembler import DeviceAssembler
from realsys.weights.delta import decode_delta, delta_bytes, encode_delta
from realsys.weights.endpoint import Connection, Endpoint
from realsys.weights.serialization import empty_on_host, flat_size
from realsys.weights.shards import BLOCK_BYTES, LocalShard, ShardLayout
from realsys.weights.sync import Publisher, Receiver
from realsys.weights.threads import MAX_THREADS
from realsys.weights.transports.network import DELTAS_A_REQUEST
from realsys.weights.version import version_of

GB, CHANGED = 1e9, 0.02
TENSOR_PARALLEL = 4
WAVES = 2  # half of the servers load at a time

# Stated, not measured: an H100 on PCIe 5, and a process's share of its host's Ethernet.
DEVICE_BYTES_A_SECOND, PCIE_BYTES_A_SECOND, LINK_BYTES_A_SECOND = 3000e9, 25e9, 10e9 / 8
LAUNCH_SECONDS, LAUNCHES_A_BLOCK = 10e-6, 20
# How often the device's memory moves each byte of the model: to cast, compare, copy and digest it on a rank, and to
# gather, digest, scatter and swap it on a server.
RANK_PASSES, SERVER_PASSES = 16, 11


def seconds(work: Callable[[], object], rounds: int = 3) -> float:
    """Of this process's CPU, in all its threads: the least of some rounds."""
    times = []
    for _ in range(rounds):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def changes(length: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A step's changes to bfloat16 elements: their indices, and by how many representable values each moves."""
    rng = np.random.default_rng(seed)
    indices = np.flatnonzero(rng.random(length, np.float32) < CHANGED).astype(np.int32)
    return indices, (rng.geometric(0.6, len(indices)) * rng.choice([-1, 1], len(indices))).astype(np.int16)


def delta_costs() -> dict[str, float]:
    """The host's work for a GPU at either end, in seconds for a gigabyte of the model, unless named otherwise."""
    length, size, count = BLOCK_BYTES // 2, BLOCK_BYTES / GB, 100
    indices, steps = changes(length)
    delta = encode_delta(indices, steps, length)
    costs = {
        "code": seconds(lambda: encode_delta(indices, steps, length), 5) / size,
        "decode": seconds(lambda: decode_delta(delta, length, 2), 5) / size,
        "wire share": delta_bytes(delta) / BLOCK_BYTES,
        "upload share": (indices.nbytes + steps.nbytes) / BLOCK_BYTES,
    }
    cold = [(indices.copy(), steps.copy()) for _ in range(40)]  # more than the processor's cache holds
    costs["pin"] = seconds(lambda: [(a.copy().size, b.copy().size) for a, b in cold]) / size / len(cold)
    with contextlib.ExitStack() as stack:
        secret = Secret.for_new_run(stack.enter_context(tempfile.TemporaryDirectory()))
        commands = {"delta": lambda receiver, key: [delta] * DELTAS_A_REQUEST, "hold": lambda receiver, key: None}
        source = stack.enter_context(contextlib.closing(Endpoint(secret, None, commands))).address
        connection = stack.enter_context(contextlib.closing(Connection(secret, None, None)))

        def fetch(command: str) -> None:
            for _ in range(count):
                connection.ask(source, command, (0, 0)).result()

        costs["empty request, s"] = seconds(lambda: fetch("hold")) / count
        before = _thread_seconds()
        total = seconds(lambda: fetch("delta"), 1)
        *_, receiving, sending = sorted(after - before.get(thread, 0) for thread, after in _thread_seconds().items())
    # The two busiest threads are ZeroMQ's, which encrypt and decrypt. The others run Python, and share the GIL.
    return costs | {
        "send": sending / count / size / DELTAS_A_REQUEST,
        "request, s": (total - sending - receiving) / count,
    }


def _thread_seconds() -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


def dispatch_seconds(size: float, ranks: int) -> float:
    """A GPU server's Python and torch calls for an update of `size` GB.

    It is the real assembler, on Qwen2.5-32B's tensors with 1/5,120 of their columns, in as many blocks as at full size.
    """
    layer = {"q": 5120, "k": 1024, "v": 1024, "o": 5120, "gate": 27648, "up": 27648, "down": (5120, 5)}
    layer |= {"q_bias": 5120, "k_bias": 1024, "v_bias": 1024, "norm1": 5120, "norm2": 5120}
    sizes = {f"{number}.{name}": rows for number in range(64) for name, rows in layer.items()}
    sizes |= {"embedding": 152064, "head": 152064}
    weights = {name: torch.zeros(rows, dtype=torch.bfloat16) for name, rows in sizes.items()}
    with mock.patch.object(shards, "BLOCK_BYTES", int(flat_size(weights) * BLOCK_BYTES / (size * GB))):
        layout = ShardLayout(weights, ranks)
        blocks = [block for rank in range(ranks) for block in layout.blocks(rank)]
    delta = encode_delta(np.zeros(1, np.int32), np.ones(1, np.int16), 1 << 20)

    def update() -> None:
        with contextlib.closing(DeviceAssembler(layout, [{"device_checksum": ""}] * ranks, weights)) as assembler:
            for block in blocks:
                assembler.patch(block, delta)
            assembler.verify(assembler.missing)

    return seconds(update, 2)


def host_costs() -> dict[str, float]:
    """Where the version passes through the hosts' memory, in seconds for a gigabyte of the model."""
    weights = {f"layer{n}": torch.randn(1 << 24).bfloat16() for n in range(8)}
    size, costs = flat_size(weights) / GB, {"loopback": loopback_seconds()}
    with contextlib.ExitStack() as stack:
        secret = Secret.for_new_run(folder := stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        source = stack.enter_context(contextlib.closing(Publisher(folder, secret)))
        first, second = (stack.enter_context(contextlib.closing(Receiver(secret, None))) for _ in range(2))

        def publish(number: int) -> Any:
            return version_of((0, number), [source.publish((0, number), LocalShard(weights))])

        def fetch(receiver: Receiver, version: Any, current: dict) -> float:
            return seconds(lambda: receiver.receive(version, current), 1) / size

        costs["write"] = seconds(lambda: publish(1)) / size
        version, rounds = publish(1), []
        costs["whole"] = min(fetch(each, version, empty_on_host(weights)) for each in (first, second))
        for number in range(2, 5):  # as in a run, the later ones reuse the memory of versions that have gone
            held, (indices, steps) = {name: each.clone() for name, each in weights.items()}, changes(1 << 24, number)
            for tensor in weights.values():
                tensor.view(torch.int16).numpy()[indices] += steps
            version = publish(number)
            finding, applying = (fetch(each, version, held) for each in (first, second))
            rounds.append((finding - applying, applying))
            source.release((0, number))
    return costs | dict(zip(("find", "apply"), map(statistics.median, zip(*rounds, strict=True)), strict=True))


def loopback_seconds() -> float:
    """The sender's CPU for a gigabyte over TCP on one host, which is the least that gloo can take."""
    data, count = bytes(BLOCK_BYTES), 10
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as near:

        def drain() -> None:
            with listener.accept()[0] as far:
                buffer = bytearray(BLOCK_BYTES)
                while far.recv_into(buffer):
                    pass

        threading.Thread(target=drain, daemon=True).start()
        began = time.thread_time()
        for _ in range(count):
            near.sendall(data)
        return (time.thread_time() - began) / (count * BLOCK_BYTES / GB)


def project_update(size: float, ranks: int, servers: int, costs: dict[str, float], manager: float) -> dict[str, float]:
    """Seconds from a step's end until all servers hold a version of `size` GB, and its stages.

    A server's stages run in different threads, a block behind each other, so the slowest sets the pace of a wave.
    """
    blocks, shard = ranks * math.ceil(size * GB / ranks / BLOCK_BYTES), size / ranks
    launches = LAUNCH_SECONDS * LAUNCHES_A_BLOCK * blocks
    crossing = size * GB * costs["upload share"] / PCIE_BYTES_A_SECOND
    on_rank = (RANK_PASSES * size * GB / DEVICE_BYTES_A_SECOND + crossing + launches) / ranks
    on_rank += LAUNCH_SECONDS * 2 * 12 * 64  # a cast and a copy for each tensor
    publishing = on_rank + shard * costs["code"] / MAX_THREADS
    # A server sends each reply FAN_OUT times and receives it once. The measured costs are of both ends.
    each_rank = math.ceil(blocks / ranks / DELTAS_A_REQUEST) * costs["request, s"] + costs["empty request, s"]
    requests = FAN_OUT * ranks * each_rank
    calls = dispatch_seconds(size, ranks) + launches + requests + size * costs["pin"]
    sending = size * FAN_OUT * max(costs["send"], GB * costs["wire share"] / LINK_BYTES_A_SECOND)
    stages = {
        "  a server's calls, under the GIL": calls,
        "  its GPU": SERVER_PASSES * size * GB / DEVICE_BYTES_A_SECOND + crossing,
        "  its decoding of the changes": size * costs["decode"] / MAX_THREADS,
        "  its sending to other servers": sending,
    }
    depth = math.ceil(math.log(servers + 1, FAN_OUT))
    filling = depth * (sending * DELTAS_A_REQUEST / blocks + costs["request, s"])
    wave = max(stages.values()) + filling
    on_hosts = shard * (costs["write"] + GB / PCIE_BYTES_A_SECOND + costs["find"] / MAX_THREADS)
    # Such a server's first rank assembles the version on its host, and then hands the other ranks their parts in turn.
    assembling = max(size * costs["apply"] / MAX_THREADS, sending) + filling
    host_wave = assembling + size * (1 - 1 / TENSOR_PARALLEL) * costs["loopback"] + size * GB / PCIE_BYTES_A_SECOND
    return {
        "Each rank finds and codes its changes": publishing,
        "The manager tells every server": servers * manager,
        "A wave of half the servers": wave,
        **stages,
        "Update of built-in servers on one GPU each": publishing + servers * manager + WAVES * wave,
        f"Update of built-in servers on {TENSOR_PARALLEL} GPUs each, at least": on_hosts
        + servers / TENSOR_PARALLEL * manager
        + WAVES * host_wave,
    }
