import collections
import random

import pytest

from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.gate import Limits
from realsys.dispatch.server_pool import MAX_REFUSALS, ServerPool
from support.dispatch import make_dispatcher, make_fleet, report, update
from support.ledgers import make_ledger


@pytest.mark.parametrize("rows", [1, 2, 7, 256, 1000])
def test_each_epoch_has_each_row_once(rows):
    ledger = make_ledger(rows, epochs=3, seed=1, skipped={1} if rows > 1 else ())
    drawn = [ledger.places[position][:2] for position in iter(ledger.draw, None)]
    assert sorted(drawn) == [(epoch, row) for epoch in range(3) for row in range(rows) if row != 1]
    assert rows < 7 or [row for epoch, row in drawn if epoch == 0] != [row for epoch, row in drawn if epoch == 1]


def test_the_shuffle_is_the_one_that_checkpoints_rely_on():
    ledger = make_ledger(512, seed=0)
    assert [ledger.places[ledger.draw()].row for _ in range(4)] == [19, 76, 11, 0]


def test_a_returned_row_goes_first_and_is_given_up_after_three_attempts():
    ledger = make_ledger(10)
    assert [ledger.draw(), ledger.draw()] == [0, 1]
    assert [(ledger.fail(0), ledger.draw()) for _ in range(3)] == [(False, 0), (False, 0), (True, 2)]
    resumed = make_ledger(10, saved=ledger.snapshot(trained={2}))
    assert [resumed.draw(), resumed.draw()] == [1, 3]
    assert resumed.counts == {"trained": 1, "rejected": 0, "failed": 1}


def test_the_staleness_bound_holds_with_stragglers_and_none_is_dropped():
    for seed in range(400):
        rng = random.Random(seed)
        limits = Limits(rng.randint(1, 4), rng.randint(0, 3), rng.choice([None, 1, 3]))
        dispatcher, ends, versions, trained, now = make_dispatcher(limits, 23, epochs=2), {}, {}, [], 0
        while True:
            for lease in dispatcher.lease():
                ends[lease.id], versions[lease.id] = now + rng.lognormvariate(0, 2), dispatcher.server_pool.version
            assert len(ends) <= limits.window
            if batch := dispatcher.take(dispatcher.step + 1):
                if not batch["groups"]:
                    break
                assert all(batch["step"] - 1 - versions[g["id"]] <= limits.max_staleness for g in batch["groups"])
                trained += [(group["epoch"], group["row"]) for group in batch["groups"]]
                update(dispatcher.server_pool, batch["step"])
            else:
                now = ends.pop(first := min(ends, key=ends.get))
                dispatcher.hand_in(first, report())
        assert sorted(trained) == [(epoch, row) for epoch in range(2) for row in range(23)]


def test_three_slow_groups_of_the_first_six_are_waited_for_and_trained():
    dispatcher, versions, slow, trained = make_dispatcher(Limits(2, 2, None), 64), {}, [], {}
    while dispatcher.step < 6:
        for lease in dispatcher.lease():
            versions[lease.id] = lease.version
            if len(versions) in (1, 3, 5):
                slow.append(lease.id)
            else:
                dispatcher.hand_in(lease.id, report())
        if batch := dispatcher.take(dispatcher.step + 1):
            trained |= {group["id"]: batch["step"] for group in batch["groups"]}
            update(dispatcher.server_pool, batch["step"])
        else:  # only once nothing else can happen
            dispatcher.hand_in(slow.pop(), report())
    assert set(list(versions)[:6]) <= trained.keys()
    assert all(step - 1 - versions[lease] <= 2 for lease, step in trained.items())


def test_a_worker_whose_groups_are_all_rejected_does_not_get_every_replacement():
    dispatcher = make_dispatcher(Limits(2, 0, None), 64, workers=["picky", "plain"])
    for _ in range(3):
        for lease in dispatcher.lease():
            dispatcher.hand_in(lease.id, report() | ({"outcome": "rejected"} if lease.worker == "picky" else {}))
    assert dispatcher.take(1)


def test_handing_in_twice_and_asking_twice_count_once():
    dispatcher = make_dispatcher(Limits(2, 0))
    first, second = dispatcher.lease()
    dispatcher.hand_in(first.id, report())
    dispatcher.hand_in(first.id, report("failed"))
    assert dispatcher.take(1) is None
    dispatcher.hand_in(second.id, report())
    assert dispatcher.take(1) == dispatcher.take(1)
    assert dispatcher.take(1)["failed_episodes"] == 0
    assert dispatcher.lease() == []


def test_tokens_older_than_their_lease_are_not_accepted():
    dispatcher = make_dispatcher(Limits(1, 0))
    update(dispatcher.server_pool, 1)
    dispatcher.hand_in(dispatcher.lease()[0].id, report(oldest=0))
    assert not any(lease.finished for lease in dispatcher.leases.values())


@pytest.mark.parametrize(("outcome", "word"), [("failed", "why"), ("rejected", "rejected")])
@pytest.mark.parametrize("epochs", [None, 1])
def test_a_run_that_gets_nothing_to_train_on_says_so(outcome, word, epochs):
    dispatcher = make_dispatcher(Limits(2, 1), rows=2, epochs=epochs)
    while leases := dispatcher.lease():
        for lease in leases:
            dispatcher.hand_in(lease.id, report(outcome))
    assert dispatcher.take(1) is None
    assert word in dispatcher.fatal_error


@pytest.mark.parametrize(("routing", "expected"), [("least_load", [2, 2]), ("round_robin", [1, 2])])
def test_each_routing_policy_picks_the_expected_servers(routing, expected):
    dispatcher = make_dispatcher(Limits(6, 1, max_concurrent=6), workers=["a", "b"], servers=3, routing=routing)
    leases = dispatcher.lease()
    assert collections.Counter(lease.server for lease in leases) == {1: 2, 2: 2, 3: 2}
    assert collections.Counter(lease.worker for lease in leases) == {"a": 3, "b": 3}
    for lease in leases[1::3]:
        dispatcher.hand_in(lease.id, report())
    dispatcher.set_workers(["a"])
    assert [lease.server for lease in dispatcher.lease()] == expected
    assert [dispatcher.route(leases[0].id) for _ in range(3)] == [1, 1, 1]
    moved = dispatcher.route(leases[0].id, avoid="url1")
    assert moved != 1
    assert dispatcher.route(leases[0].id) == moved


def test_servers_load_in_waves_and_a_new_server_serves_only_after_loading():
    server_pool = make_fleet(4)
    server_pool.add(5, "url5", 100)
    server_pool.set_target({"rollback": 0, "number": 1})
    assert (server_pool.next_loads(), server_pool.next_loads()) == ([1, 2, 5], [])
    assert 5 not in {server_pool.route(0, {}) for _ in range(10)}
    for key in (1, 2, 5):
        server_pool.loaded(key, key / 100)
    assert {server_pool.route(1, {}) for _ in range(10)} == {1, 2, 5}
    assert (server_pool.version, server_pool.gap_at(1), server_pool.next_loads()) == (0, None, [3, 4])
    server_pool.loaded(3, 0.0)
    server_pool.remove(4)
    assert (server_pool.version, server_pool.gap_at(1)) == (1, 0.05)


def test_a_server_that_keeps_refusing_is_taken_out_of_rotation():
    server_pool = make_fleet(2)
    server_pool.set_target({"rollback": 0, "number": 1})
    while wave := server_pool.next_loads():
        server_pool.refused(1) if wave == [1] else server_pool.loaded(2, 0.0)
    assert (server_pool.version, server_pool.all_refuse) == (1, False)
    assert {server_pool.route(0, {}) for _ in range(4)} == {2}


def test_weights_from_before_a_rollback_never_serve():
    server_pool = make_fleet()
    update(server_pool, 9)
    server_pool.set_rollback(1)
    update(server_pool, 10)
    assert (server_pool.version, server_pool.route(0, {})) == (None, None)
    update(server_pool, 5, rollback=1)
    assert (server_pool.version, server_pool.route(5, {})) == (5, 1)


class PlainFleet:
    """A reference for ServerPool, which scans every server for every decision."""

    def __init__(self, routing):
        self.members, self.by_load, self.choices = {}, routing == "least_load", 0
        self.rollback, self.wanted, self.version = -1, None, None

    def add(self, key, url, context):
        blank = {"holds": None, "loading": None, "refusals": 0, "draining": False, "gap": 0.0, "chosen": 0}
        self.members.setdefault(key, {"url": url, **blank})

    def remove(self, key):
        del self.members[key]
        self.raise_version()

    def drain(self, key, draining):
        self.members[key]["draining"] = draining

    def set_rollback(self, rollback):
        self.rollback, self.wanted, self.version = rollback, None, None

    def set_target(self, version):
        self.wanted = (self.rollback, version["number"])
        for member in self.members.values():
            member["refusals"] = min(member["refusals"], MAX_REFUSALS - 1)

    def next_loads(self):
        serving, chosen = self.serving(self.version or 0), []
        for key, member in self.members.items():
            behind = self.wanted and member["holds"] != self.wanted and member["refusals"] < MAX_REFUSALS
            room = sum(bool(each["loading"]) for each in serving.values()) < max(1, len(serving) // 2)
            if behind and not member["loading"] and (room or key not in serving):
                member["loading"] = self.wanted
                chosen.append(key)
        return chosen

    def loaded(self, key, gap):
        self.members[key] |= {"holds": self.members[key]["loading"], "loading": None, "refusals": 0, "gap": gap}
        self.raise_version()

    def refused(self, key):
        self.members[key] |= {"loading": None, "refusals": self.members[key]["refusals"] + 1}
        self.raise_version()

    def gap_at(self, number):
        gaps = [member["gap"] for member in self.serving(number).values()]
        return max(gaps) if gaps and self.version is not None and self.version >= number else None

    def route(self, oldest, leases, current=None, avoid=None):
        loads = collections.Counter(lease.server for lease in leases if not lease.finished and self.by_load)
        fit = self.serving(oldest)
        fit = {key: member for key, member in fit.items() if member["url"] != avoid} or fit
        if current in fit or not fit:
            return current if fit else None
        key = min(fit, key=lambda key: (fit[key]["draining"], loads[key], fit[key]["chosen"]))
        fit[key]["chosen"] = self.choices = self.choices + 1
        return key

    def serving(self, oldest):
        fit = {key: member for key, member in self.members.items() if member["refusals"] < MAX_REFUSALS}
        return {key: member for key, member in fit.items() if (member["holds"] or (-1,)) >= (self.rollback, oldest)}

    def raise_version(self):
        held = [member["holds"][1] for member in self.serving(self.version or 0).values()]
        self.version = min(held, default=self.version)


def plain_batch(step, size, leases):
    batch = sorted((lease for lease in leases if lease.finished), key=lambda lease: (lease.due, lease.position))[:size]
    left = sorted(lease.due for lease in leases if lease not in batch)
    in_time = all(count <= (due - step) * size for count, due in enumerate(left, 1))
    return batch if len(batch) == size and in_time else None


class Comparison:
    """Events at random. Each decision must be the one that the plain rules make."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.limits = Limits(rng.randint(1, 6), rng.randint(0, 3), rng.choice([None, None, 7]))
        routing, self.refusing = rng.choice(["least_load", "least_load", "round_robin"]), rng.choice([0.1, 0.7])
        self.server_pool, self.plain = ServerPool(routing), PlainFleet(routing)
        self.roll_back()
        for _ in range(rng.randint(1, 10)):
            self.add_server()

    def run(self):
        usual = [self.send_loads, self.end_load, self.end_load, self.lease, self.hand_in, self.hand_in, self.take]
        rare = [self.add_server, self.remove_server, self.drain, self.set_workers, self.lose, self.route, self.route]
        for event in self.rng.choices(usual * 25 + rare * 4 + [self.roll_back], k=500):
            event()
            assert self.server_pool.version == self.plain.version
            assert self.server_pool.gap_at(self.dispatcher.step) == self.plain.gap_at(self.dispatcher.step)
        needed = {lease.worker for lease in self.leases() + self.dispatcher._taken}
        needed |= {lease.server for lease in self.leases() if not lease.finished}
        assert set(filter(self.dispatcher.needs, [*"abcde", *range(1, 13)])) == needed

    def both(self, method, *args):
        assert getattr(self.server_pool, method)(*args) == getattr(self.plain, method)(*args)

    def leases(self):
        return list(self.dispatcher.leases.values())

    def some(self, items, most=1):
        return self.rng.sample(items := list(items), min(len(items), self.rng.randint(1, most)))

    def roll_back(self):
        self.both("set_rollback", self.plain.rollback + 1)
        self.dispatcher, self.turns = Dispatcher(self.limits, make_ledger(1000), self.server_pool, 0, "x"), []
        self.set_workers()
        self.both("set_target", {"rollback": self.plain.rollback, "number": 0})

    def add_server(self):
        self.both("add", key := self.rng.randint(1, 12), f"url{key}", 100)

    def remove_server(self):
        for key in self.some(self.plain.members):
            self.both("remove", key)

    def drain(self):
        for key in self.some(self.plain.members):
            self.both("drain", key, self.rng.random() < 0.6)

    def send_loads(self):
        self.both("next_loads")

    def end_load(self):
        for key in self.some((key for key, member in self.plain.members.items() if member["loading"]), 3):
            refuses = key % 2 and self.rng.random() < self.refusing
            self.both("refused", key) if refuses else self.both("loaded", key, self.rng.random())

    def set_workers(self):
        self.rollout_pool = self.some("abcde", 5)
        self.dispatcher.set_workers(self.rollout_pool)

    def lose(self):
        self.dispatcher.lose(worker := self.rng.choice("abcde"))
        self.dispatcher.ledger.suspects.clear()  # the plain rules blame no row
        self.rollout_pool, self.turns = (
            [each for each in old if each != worker] for old in (self.rollout_pool, self.turns)
        )

    def lease(self):
        leases, version = self.leases(), self.plain.version
        running = sum(not lease.finished for lease in leases)
        accepted = self.dispatcher.step * self.limits.batch_size + len(leases) - running
        can = version is not None and self.rollout_pool and self.plain.serving(version)
        made = self.dispatcher.lease()
        limits = self.limits
        room = (self.dispatcher.lookahead.batches + version + 1) * limits.batch_size - accepted - running if can else 0
        assert len(made) == max(0, min(room, limits.window - running))
        for lease in made:
            busy = collections.Counter(each.worker for each in leases if not each.finished)
            last_turn = {worker: turn for turn, worker in enumerate(self.turns)}
            assert lease.worker == min(self.rollout_pool, key=lambda worker: (busy[worker], last_turn.get(worker, -1)))
            assert lease.server == self.plain.route(version, leases)
            self.turns.append(lease.worker)
            leases.append(lease)

    def route(self):
        assert self.dispatcher.route(None) == self.plain.route(self.plain.version or 0, [])
        for lease in self.some(self.leases()):
            avoid = self.rng.choice([None, f"url{lease.server}"])
            expected = self.plain.route(lease.version, self.leases(), lease.server, avoid)
            assert self.dispatcher.route(lease.id, avoid) == expected

    def hand_in(self):
        for lease in self.some(self.leases(), 6):
            self.dispatcher.hand_in(lease.id, report(self.rng.choice(["finished"] * 8 + ["rejected", "failed"])))

    def take(self):
        step, size = self.dispatcher.step + 1, self.limits.batch_size
        expected = plain_batch(step, size, self.leases())
        batch = self.dispatcher.take(step)
        assert (batch and [group["id"] for group in batch["groups"]]) == (expected and [each.id for each in expected])
        if batch and self.rng.random() < 0.2:
            self.dispatcher.give_back(step, [batch["groups"][0]["id"]])
        elif batch:
            self.both("set_target", {"rollback": self.plain.rollback, "number": step})


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)], ids=str)
def test_counts_and_heaps_decide_as_the_plain_rules_do(seeds):
    for seed in seeds:
        Comparison(seed).run()


def test_a_batch_has_the_errors_of_the_episodes_that_failed_since_the_one_before():
    dispatcher = make_dispatcher(Limits(batch_size=2, max_staleness=0))
    first, second = dispatcher.lease()
    dispatcher.hand_in(first.id, report() | {"failed_episodes": 3, "error": f"start {'x' * 10**5} end"})
    dispatcher.hand_in(second.id, report())
    (failure,) = dispatcher.take(1)["failures"]
    assert (failure["row"], failure["episodes"]) == (dispatcher.ledger.places[first.position].row, 3)
    assert failure["error"].startswith("start") and failure["error"].endswith("end") and len(failure["error"]) < 5000
    dispatcher.give_back(1, [second.id])
    dispatcher.hand_in(dispatcher.lease()[0].id, report())
    assert dispatcher.take(1)["failures"] == [failure]
    update(dispatcher.server_pool, 1)
    for lease in dispatcher.lease():
        dispatcher.hand_in(lease.id, report())
    assert "failures" not in dispatcher.take(2)
