"""What a message and a byte cost each process, and from that what a step on 64 and 1,024 GPUs would ask of it.

docs/scaling.md has the method and the assumptions.
"""

import argparse
import contextlib
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import torch

import realsys
from harness import print_table
from manager import Run
from realsys.control import wire
from realsys.control.security import Secret
from realsys.dispatch.broadcast_tree import FAN_OUT
from realsys.distributed import SINGLE_PROCESS
from realsys.launch.resources import keep_memory
from realsys.rollout.episode import Episode, Sample, from_plain, to_plain
from realsys.runs.folder.files import json_line
from realsys.training.balance import assign_to_ranks
from realsys.training.metrics import _summary, batch_metrics
from realsys.weights.serialization import empty_on_host
from realsys.weights.sync import Publisher, Receiver
from weight_bytes import Meter

EPISODES, TOKENS, CHANGED, GB = 8, 2000, 0.015, 1e9


def seconds(work: Callable[[], object], rounds: int = 3) -> float:
    """Of this process's CPU, in all its threads: the least of some rounds."""
    times = []
    for _ in range(rounds):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def sent(value: object) -> object:
    return wire.decode(wire.encode(bytes(wire.ID_BYTES), value))


def manager_costs() -> dict[str, float]:
    with realsys.make_controller("zmq", "benchmark", "scaling") as controller:
        run = Run(controller, 1000, 4000, "network")
        run.dispatch(1)
        return {"group": run.measure(run.dispatch, 20_000)[1], "server": run.measure(run.update, 5000)[1]}


def message_costs() -> dict[str, float]:
    """In microseconds."""
    rng, count, worker = random.Random(0), 4000, ["rollout_worker/10", *["tcp://10.10.10.10:40000"] * 2]
    places = [{"id": f"abcdef01-{n}", "worker": worker, "epoch": 0, "row": n, "tokens": n} for n in range(count)]
    ledger = {"trained": [[0, n] for n in range(count)]}

    def episode(tokens: int) -> Episode:
        ids, logprobs = [rng.randrange(150_000) for _ in range(tokens)], [-rng.random() for _ in range(tokens)]
        return Episode([Sample(ids[:200], ids, [1] * tokens, logprobs, [7] * tokens, "stop", "four" * tokens)], 1.0)

    def lead() -> None:
        assign_to_ranks([place["tokens"] for place in sent(sent(places))], 1, 256)
        sent([_summary(8, short[0])] * EPISODES * count)
        batch_metrics(8, [short] * count, SINGLE_PROCESS)

    def fetch() -> None:
        batch_metrics(8, [[from_plain(each) for each in sent([to_plain(each) for each in group])]], SINGLE_PROCESS)

    short, group = [episode(1) for _ in range(EPISODES)], [episode(TOKENS) for _ in range(EPISODES)]
    return {
        "master": 1e6 * seconds(lambda: (sent(places), json_line(sent(sent(ledger))))) / count,
        "leader": 1e6 * seconds(lead) / count,
        "token": 1e6 * seconds(fetch) / (EPISODES * TOKENS),
        "token bytes": len(wire.encode(b"", [to_plain(each) for each in group])[0]) / (EPISODES * TOKENS),
    }


def weight_costs() -> dict[str, float]:
    """In seconds for a gigabyte of the model, with one changed element in 67, each by one representable value."""
    weights = {f"layer{n}": torch.randn(1 << 24, dtype=torch.bfloat16) for n in range(8)}
    size, costs = sum(each.nbytes for each in weights.values()) / GB, {}
    with contextlib.ExitStack() as stack:
        secret = Secret.for_new_run(folder := stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        source = stack.enter_context(contextlib.closing(Publisher(folder, secret)))
        first, second, counted = (stack.enter_context(contextlib.closing(Receiver(secret, None))) for _ in range(3))

        def publish(number: int) -> dict:
            return source.publish((0, number), weights)

        def timed(receiver: Receiver, version: dict, current: dict) -> tuple[float, float]:
            """The receiving thread's CPU, and that of all others: the source's, and both ends' encryption."""
            began = time.thread_time(), time.process_time()
            receiver.receive(version, current)
            own = time.thread_time() - began[0]
            return own / size, (time.process_time() - began[1] - own) / size

        costs["write"] = seconds(lambda: publish(1)) / size
        version, held = publish(1), {name: each.clone() for name, each in weights.items()}
        costs["whole"] = min(timed(each, version, empty_on_host(held))[1] for each in (first, second, counted))
        rounds, meter = [], Meter(source.address)
        for number in range(2, 7):  # as in a run, the later ones reuse the memory of versions that have gone
            for bits in (each.view(torch.int16) for each in weights.values()):
                bits[torch.rand(len(bits)) < CHANGED] += 1
            version = publish(number)
            (_, finding), (applying, sending) = (timed(each, version, held) for each in (first, second))
            rounds.append((finding - sending, applying, sending))
            held = counted.receive(version | {"source": meter.endpoint}, held)
            source.release((0, number))
    costs |= zip(("find", "apply", "send"), map(statistics.median, zip(*rounds, strict=True)), strict=True)
    return costs | {"share": meter.bytes / len(rounds) / (size * GB)}


def project(gpus: int, args: argparse.Namespace, manager: dict, messages: dict, weights: dict) -> dict[str, float]:
    ranks, servers = gpus // 4, gpus - gpus // 4
    groups, size = servers * args.rate * args.step / (EPISODES * TOKENS), 2 * args.billions
    # Half of the servers load at a time. The second half finds a holder each.
    rounds = math.ceil(math.log(servers / 2 + 1, FAN_OUT + 1)) + 1
    feeding = size * max(weights["apply"], FAN_OUT * weights["send"])
    return {
        "Servers": servers,
        "Groups a step": groups,
        "Manager, s": (groups * manager["group"] + servers * manager["server"]) / 1e6,
        "Master, s": groups * messages["master"] / 1e6,
        "First rank, for the batch's metadata, s": groups * messages["leader"] / 1e6,
        "Each rank, for its samples, s": groups * EPISODES * TOKENS * messages["token"] / 1e6 / ranks,
        "  if one rank fetched them all, s": groups * EPISODES * TOKENS * messages["token"] / 1e6,
        "First rank, writing a version and finding its changes, s": size * (weights["write"] + weights["find"]),
        "Rounds from server to server": rounds,
        "From a step's end until all servers hold it, s": size * (weights["write"] + weights["find"])
        + rounds * feeding,
        "Sent by the trainer at most, GB": min(servers, FAN_OUT * (rounds - 1)) * size * weights["share"],
        "  if it fed every server, GB": servers * size * weights["share"],
        "  and s": servers * size * weights["send"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[64, 1024], help="of which a quarter train")
    parser.add_argument("--billions", type=float, default=7.5, help="of parameters")
    parser.add_argument("--rate", type=float, default=2500, help="tokens a second from each server")
    parser.add_argument("--step", type=float, default=60, help="seconds")
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_memory()  # as the trainer and the servers do
    costs = manager_costs(), message_costs(), weight_costs()
    for title, found in zip(("manager, us", "messages, us", "weights, s/GB"), costs, strict=True):
        print(f"measured, {title}: " + "; ".join(f"{name} {value:.3g}" for name, value in found.items()))
    print("\nProjected, for a step:")
    print_table({f"{gpus:,} GPUs": project(gpus, args, *costs) for gpus in args.gpus})


if __name__ == "__main__":
    main()
