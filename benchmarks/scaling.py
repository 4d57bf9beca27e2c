"""What a message and a byte cost each process, and from that what a step on 64 and 1,024 GPUs would ask of it.

This is a projection: arithmetic on costs that are measured on this CPU, and on assumed hardware.

Measured: the real manager among 1,000 simulated servers, over encrypted sockets; the master's and the ranks' code on
made-up messages; and the real weight transfer on loopback, with 2% of the elements changed. Torch calls are timed on
the model's own list of tensors, made narrow, in as many blocks or buckets as at full size.

Assumed:
- An H100 has 3 TB/s of memory bandwidth, 25 GB/s over PCIe, and takes 10 us for a launch.
- A process that sends deltas has 10 Gb/s of Ethernet and eight free cores. NCCL gets 80% of 400 Gb/s for each GPU.
- vLLM and SGLang take 5 ms for a bucket, 0.2 ms for a tensor, and 1 s to pause, finish and score the probe.
- A quarter of the GPUs train. A group is 8 episodes of 2,000 tokens.

Left out:
- FSDP's own traffic, and the wait for a training pass that is running when an update is due.
- A built-in server's decoding loop, which shares the GIL and the GPU with the update, and its probe.
- A built-in server that joins late. It is sent a full copy, which takes minutes.
- Rollout workers, evaluations, and the controller, which has no part in a step.
"""

import argparse
import random

import torch

import realsys
from broadcast_costs import broadcast_costs, project_broadcast
from harness import print_table
from manager import Run, weights
from realsys.control import wire
from realsys.distributed import SINGLE_PROCESS
from realsys.launch.resources import keep_memory
from realsys.rollout.episode import Episode, Sample, from_plain, to_plain
from realsys.runs.folder.files import json_line
from realsys.training.balance import assign_to_ranks
from realsys.training.metrics import _summary, batch_metrics
from update_costs import GB, delta_costs, host_costs, project_update, seconds

EPISODES, TOKENS = 8, 2000


def sent(value: object) -> object:
    return wire.decode(wire.encode(bytes(wire.ID_BYTES), value))


def manager_costs(rank_counts: list[int]) -> dict[str, float]:
    """In microseconds. A version's message grows with the trainer's ranks."""
    with realsys.make_controller("zmq", "benchmark", "scaling") as controller:
        run = Run(controller, 1000, 4000, "network")
        run.dispatch(1)
        costs = {"group": run.measure(run.dispatch, 12_000)[1]}
        for ranks in rank_counts:
            run.weights = weights(ranks)
            costs[f"server, {ranks} ranks"] = run.measure(run.update, 3000)[1]
        return costs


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


def listed(costs: dict[str, float]) -> str:
    return "; ".join(f"{name} {value:.3g}" for name, value in costs.items())


def project(gpus: int, args: argparse.Namespace, manager: dict, messages: dict, updates: dict) -> dict[str, float]:
    ranks, servers = gpus // 4, gpus - gpus // 4
    groups, telling = servers * args.rate * args.step / (EPISODES * TOKENS), manager[f"server, {ranks} ranks"]
    broadcast = broadcast_costs(ranks)
    print(f"measured, a broadcast from {ranks} ranks: {listed(broadcast)}")
    return {
        "Servers": servers,
        "Groups a step": groups,
        "Manager, s": (groups * manager["group"] + servers * telling) / 1e6,
        "Master, s": groups * messages["master"] / 1e6,
        "First rank, for the batch's metadata, s": groups * messages["leader"] / 1e6,
        "Each rank, for its samples, s": groups * EPISODES * TOKENS * messages["token"] / 1e6 / ranks,
        "  if one rank fetched them all, s": groups * EPISODES * TOKENS * messages["token"] / 1e6,
        **project_update(broadcast["bytes"] / GB, ranks, servers, updates, telling / 1e6),
        **project_broadcast(ranks, servers, broadcast),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, nargs="+", default=[64, 1024], help="of which a quarter train")
    parser.add_argument("--rate", type=float, default=2500, help="tokens a second from each server")
    parser.add_argument("--step", type=float, default=60, help="seconds")
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_memory()  # as the trainer and the servers do
    costs = manager_costs([gpus // 4 for gpus in args.gpus]), message_costs(), delta_costs() | host_costs()
    for title, found in zip(("manager, us", "messages, us", "weights, s/GB"), costs, strict=True):
        print(f"measured, {title}: {listed(found)}")
    columns = {f"{gpus:,} GPUs": project(gpus, args, *costs) for gpus in args.gpus}
    print("\nProjected, for a step of Qwen2.5-32B. Updates are in seconds:")
    print_table(columns)


if __name__ == "__main__":
    main()
