"""The real manager in its own process, over TCP, among 100 and 1,000 simulated servers in turn.

A dispatch is a lease sent, handed in, taken in a batch and dropped. Each step's version goes to every server, and
the figures per dispatch include that. The servers and rollout workers have encrypted sockets, and answer at once.
"""

import argparse
import collections
import contextlib
import itertools
import random
import statistics
import time
from pathlib import Path

import psutil

import realsys
from realsys.config import Job, RunConfig
from realsys.protocol import MANAGER

CROWD = f"{Path(__file__).resolve().with_name('manager_crowd.py')}:Crowd"
SERVERS, WORKERS = "servers/0", "rollout_workers/0"
STALENESS, ROWS, SERVERS_PER_WORKER = 2, 100_000, 10
ORDERS = {"number": 0, "paused": False, "counts": {}}


def weights(ranks: int = 1) -> dict[str, object]:
    """The rest of a `Version`, at its real size."""
    rng = random.Random(0)
    shard = {"path": "/dev/shm/realsys-12345678/shard-0/000000-000000000001.safetensors", "source": "tcp://127.0.0.1:1"}
    shard["checksum"] = rng.randbytes(16).hex()
    return {
        "shards": [shard] * ranks,
        "probe_ids": [rng.randrange(50_000) for _ in range(24)],
        "probe_logprobs": [-rng.random() for _ in range(23)],
    }


class Run:
    """A manager and its crowd. This process is the master, and its trainer takes no time."""

    def __init__(self, controller: realsys.Controller, servers: int, batch: int, way: str = "auto") -> None:
        self.controller, self.servers, self.batch, self.weights = controller, servers, batch, weights()
        settings = {"trainer": {"batch_size": batch, "steps": 1 << 20}, "rollout": {"max_staleness": STALENESS}}
        settings["network"] = {"weights": way}
        run = RunConfig.model_validate({"model": "none", "data": {"train": "none"}, "reward": "none:none"} | settings)
        job = Job(run=run, model_folder="", weights_folder="", digests={})
        workers = max(1, servers // SERVERS_PER_WORKER)
        controller.supervisor.commands["run.orders"] = lambda: ORDERS
        controller.start(
            [
                realsys.WorkerGroup("gserver_manager", "gserver_manager", 1, job),
                realsys.WorkerGroup("servers", CROWD, 1, {"kind": "generation_server", "count": servers}),
                realsys.WorkerGroup("rollout_workers", CROWD, 1, {"kind": "rollout_worker", "count": workers}),
            ]
        )
        self.manager = psutil.Process(controller.status()[MANAGER].pid)
        controller.request(SERVERS, "reach", {"watched": servers})
        controller.request(WORKERS, "reach", {"watched": workers})
        self.call("open", rollback=0, step=0, ledger=None, data={"train": {"rows": ROWS, "skipped": []}}).result()
        self.versions, self.step = itertools.count(), 0
        self.publish().result()
        self.call("take_batch", step=1).result()

    def call(self, command: str, **args: object):
        return self.controller.submit(MANAGER, command, args)

    def publish(self):
        return self.call("update", version={"number": next(self.versions), "rollback": 0, **self.weights})

    def dispatch(self, count: int) -> int:
        """As the master does it: a version goes out while the next batch is taken. It starts and ends at rest."""
        steps, update = max(1, count // self.batch), None
        for _ in range(steps):
            self.step += 1
            if update:
                update.result()
            update = self.publish()
            assert len(self.call("take_batch", step=self.step + 1).result()["groups"]) == self.batch
        update.result()
        goal = {"dropped": self.step * self.batch, "run": (self.step + STALENESS + 1) * self.batch}
        counts = self.controller.request(WORKERS, "reach", goal)
        assert all(counts[name] == goal[name] for name in goal), (counts, goal)
        while self.call("doing").result()["progress"] < goal["run"]:  # the last hand-ins are on their way
            pass
        return steps * self.batch

    def update(self, count: int) -> int:
        """Versions alone. No dispatch may follow, since the steps are left behind."""
        self.call("set_orders", orders=ORDERS | {"number": 1, "paused": True}).result()
        for _ in range(versions := max(1, count // self.servers)):
            self.publish().result()
        return versions * self.servers

    def measure(self, work, count: int) -> tuple[float, float]:
        """How many a second, and the microseconds of CPU that each took in all of the manager's threads."""
        cpu, start = sum(self.manager.cpu_times()[:2]), time.perf_counter()
        done = work(count)
        return done / (time.perf_counter() - start), (sum(self.manager.cpu_times()[:2]) - cpu) / done * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--groups", type=int, default=4, help="in a batch, for each server; thrice that are in flight")
    parser.add_argument("--dispatches", type=int, default=20_000, help="in a round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    table = collections.defaultdict(lambda: collections.defaultdict(list))
    with contextlib.ExitStack() as stack:
        runs = []
        for servers in args.servers:
            controller = stack.enter_context(realsys.make_controller("zmq", "benchmark", f"manager{servers}"))
            runs.append(Run(controller, servers, args.groups * servers))
            runs[-1].dispatch(1)
        for run in runs * args.rounds:
            rate, cpu = run.measure(run.dispatch, args.dispatches)
            table["dispatches a second"][run.servers].append(rate)
            table["manager CPU, us a dispatch"][run.servers].append(cpu)
        for run in runs * args.rounds:
            _, cpu = run.measure(run.update, args.dispatches // 4)
            table["manager CPU, us a server update"][run.servers].append(cpu)
    print(f"{'median (least to most)':32}" + "".join(f"{f'{servers:,} servers':>28}" for servers in args.servers))
    for row, values in table.items():
        cells = (f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})" for each in values.values())
        print(f"{row:32}" + "".join(f"{cell:>28}" for cell in cells))


if __name__ == "__main__":
    main()
