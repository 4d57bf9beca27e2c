"""The real dispatch code, in a seeded world of late, lost and repeated messages, crashes and stragglers.

python tests/support/simulation.py 10000
"""

import functools
import heapq
import itertools
import random
import sys

from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.gate import Limits
from realsys.dispatch.server_pool import ServerPool
from support.ledgers import make_ledger

FAULTY_EVENTS = 1500  # after that the world is calm, and the run has to finish
MAX_EVENTS = 30_000


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.limits = Limits(rng.randint(1, 4), rng.randint(0, 3), rng.choice([None, None, 1, 5]))
        self.rows, self.epochs, self.seed = rng.randint(20, 40), rng.randint(1, 2), seed
        self.skipped, self.bad, self.unwanted = ({row} for row in rng.sample(range(self.rows), 3))
        self.deadly = (
            set(rng.sample(range(self.rows), rng.choice([0, 0, 1, 3]))) - self.skipped
        )  # they kill their worker
        self.fault_rate = rng.choice([0, 0.02, 0.1])
        self.now, self.events, self.queue, self.numbers = 0.0, 0, [], itertools.count(1)
        # What is true, whatever the manager believes.
        self.servers = {next(self.numbers): None for _ in range(rng.randint(1, 3))}  # its rollback and version
        self.workers = {next(self.numbers): {} for _ in range(rng.randint(1, 3))}  # by lease, its tokens' versions
        self.history, self.checkpoint, self.rollback, self.done = [], [], 0, False
        self.new_manager()

    def run(self):
        while not self.done:
            self.decide()
            assert self.queue and self.events < MAX_EVENTS, "the run hangs"
            self.now, _, action = heapq.heappop(self.queue)
            self.events += 1
            action()
            if self.unlucky() and not self.done:
                self.rng.choice([self.kill_server, self.kill_worker] * 3 + [self.new_manager, self.kill_trainer])()
            self.check()
        self.check_end()

    # The network.

    def later(self, action, *args, mean=0.0):
        delay = self.rng.lognormvariate(mean, 1.5)
        heapq.heappush(self.queue, (self.now + delay, next(self.numbers), functools.partial(action, *args)))

    def send(self, action, *args):
        """It may also come again, much later."""
        self.later(action, *args, mean=-3)
        if self.unlucky():
            self.later(action, *args, mean=1)

    def unlucky(self):
        return self.events < FAULTY_EVENTS and self.rng.random() < self.fault_rate

    # The manager.

    def new_manager(self):
        self.server_pool, self.known = ServerPool(self.rng.choice(["least_load", "round_robin"])), []
        for key in self.servers:
            self.later(self.enlist, self.server_pool, key)
        for key in self.workers:
            self.later(self.enlist, self.server_pool, key)
        self.open()

    def enlist(self, server_pool, key):
        if server_pool is self.server_pool and key in self.servers:
            server_pool.add(key, str(key), 100)
        elif server_pool is self.server_pool and key in self.workers and key not in self.known:
            self.known.append(key)

    def open(self):
        saved = self.history[-1]["ledger"] if self.history else None
        ledger = make_ledger(self.rows, epochs=self.epochs, seed=self.seed, skipped=self.skipped, saved=saved)
        self.server_pool.set_rollback(self.rollback)
        self.dispatcher = Dispatcher(self.limits, ledger, self.server_pool, len(self.history), str(next(self.numbers)))
        self.training = False
        for held in self.workers.values():
            held.clear()
        self.send(self.server_pool.set_target, {"rollback": self.rollback, "number": len(self.history)})

    def decide(self):
        dispatcher, server_pool = self.dispatcher, self.server_pool
        for key in server_pool.next_loads():
            self.later(self.load, server_pool, key, server_pool.target)
        if not self.training and (batch := dispatcher.take(len(self.history) + 1)):
            self.training = True
            self.later(self.train, dispatcher, batch)
        for lease in dispatcher.leases_to_free():
            self.workers.get(lease.worker, {}).pop(lease.id, None)
        dispatcher.set_workers(self.known)
        for lease in dispatcher.lease():
            self.workers.get(lease.worker, {})[lease.id] = []
            self.later(self.generate, dispatcher, lease, lease.server)

    # Servers, rollout workers and the trainer.

    def load(self, server_pool, key, version):
        if key in self.servers and server_pool is self.server_pool:
            if self.unlucky():
                return (
                    self.later(server_pool.refused, key)
                    if server_pool.members[key].refusals < 2
                    else self.kill_server(key)
                )
            self.servers[key] = (version["rollback"], version["number"])
            self.later(server_pool.loaded, key, 0.0, mean=-3)

    def generate(self, dispatcher, lease, server):
        tokens = self.workers.get(lease.worker, {}).get(lease.id)
        if tokens is None:
            return
        if server not in self.servers:
            return self.later(self.generate, dispatcher, lease, dispatcher.route(lease.id, str(server)))
        assert self.servers[server], "a server without weights is asked"
        tokens.append(self.servers[server])
        if self.rng.random() < 0.4:
            return self.later(self.generate, dispatcher, lease, server)
        row = dispatcher.ledger.places[lease.position].row
        if row in self.deadly or self.unlucky():  # a hand-in is lost only with its connection
            return self.kill_worker(lease.worker)
        outcome = "failed" if row in self.bad or self.unlucky() else "rejected" if row in self.unwanted else "finished"
        # It does not tell its oldest version: the manager's check of that would hide a fault in routing.
        self.send(dispatcher.hand_in, lease.id, {"outcome": outcome, "oldest": None, "failed_episodes": 0, "error": ""})

    def train(self, dispatcher, batch):
        if dispatcher is not self.dispatcher:
            return
        self.training, step = False, batch["step"]
        if self.unlucky():  # the batch is lost with the master, and the next asks for it again
            return
        if not batch["groups"]:
            self.done, self.last = True, batch
            return
        held = {group["id"]: self.workers.get(group["worker"], {}).get(group["id"]) for group in batch["groups"]}
        if missing := [lease for lease, tokens in held.items() if tokens is None]:
            dispatcher.give_back(step, missing)
            return self.send(dispatcher.give_back, step, missing)
        assert step == len(self.history) + 1
        for rollback, version in itertools.chain(*held.values()):
            assert rollback == self.rollback, "a token from an abandoned future is trained"
            assert 0 <= step - 1 - version <= self.limits.max_staleness, "the staleness bound is broken"
        self.history.append(batch)
        if step % 3 == 0:
            self.checkpoint = list(self.history)
        self.send(self.server_pool.set_target, {"rollback": self.rollback, "number": step})

    def kill_server(self, key=None):
        del self.servers[key := key or self.rng.choice(list(self.servers))]
        self.later(self.server_pool.remove, key)
        self.servers[new := next(self.numbers)] = None
        self.later(self.enlist, self.server_pool, new, mean=1)

    def kill_worker(self, key=None):
        del self.workers[key := key or self.rng.choice(list(self.workers))]
        self.later(self.notice_loss, key)
        self.workers[new := next(self.numbers)] = {}
        self.later(self.enlist, self.server_pool, new)

    def notice_loss(self, key):
        self.known = [worker for worker in self.known if worker != key]
        self.dispatcher.lose(key)

    def kill_trainer(self):
        self.history, self.rollback = list(self.checkpoint), self.rollback + 1
        self.open()

    # The invariants.

    def check(self):
        dispatcher, ledger, limits = self.dispatcher, self.dispatcher.ledger, self.limits
        leases = list(dispatcher.leases.values())
        places = ledger._returned + [lease.position for lease in leases + dispatcher._taken]
        assert sorted(places) == sorted(ledger.attempts), "a prompt is in two places, or in none"
        assert sum(not lease.finished for lease in leases) <= (limits.max_concurrent or 1 << 30), "too many run at once"
        for count, due in enumerate(sorted(lease.due for lease in leases), 1):
            assert count <= (due - dispatcher.step) * limits.batch_size, "a group can't be trained by its step"
        running = [lease for lease in leases if not lease.finished]
        for lease in running:
            if (suspect := ledger.suspects.get(lease.position)) and suspect.max_jobs:
                assert sum(each.worker == lease.worker for each in running) <= suspect.max_jobs, (
                    "a suspect row runs beside too many others"
                )
        assert not dispatcher.fatal_error

    def check_end(self):
        trained = [(group["epoch"], group["row"]) for batch in self.history for group in batch["groups"]]
        closed = [
            tuple(place) for batch in (*self.history, self.last) for each in batch["closed"].values() for place in each
        ]
        expected = [(epoch, row) for epoch in range(self.epochs) for row in range(self.rows) if row not in self.skipped]
        assert sorted(trained + closed) == expected, "a prompt is lost, or trained twice"
        if not self.fault_rate:
            failed = {row for batch in (*self.history, self.last) for _, row in batch["closed"]["failed"]}
            assert failed == self.bad | self.deadly, "a row is blamed for its neighbour"
        assert all(len(batch["groups"]) == self.limits.batch_size for batch in self.history[:-1])
        assert self.last["ledger"]["counts"]["trained"] == len(trained)


def simulate(seeds):
    for seed in seeds:
        try:
            World(seed).run()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


if __name__ == "__main__":
    simulate(range(int(sys.argv[1])))
    print(f"the invariants held for {sys.argv[1]} seeds")
