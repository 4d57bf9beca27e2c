import collections
import random

import pytest

from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.fleet import Fleet
from realsys.dispatch.gate import Limits
from realsys.dispatch.ledger import Ledger


def report(outcome="finished", oldest=None):
    return {"outcome": outcome, "oldest": oldest, "failed_episodes": int(outcome == "failed"), "error": "why"}


def update(fleet, number, rollback=0):
    fleet.aim({"rollback": rollback, "number": number})
    while wave := fleet.next_loads():
        for key in wave:
            fleet.loaded(key, 0.0)


def make_fleet(servers=1, routing="least_load"):
    fleet = Fleet(routing)
    fleet.enter(0)
    for key in range(1, servers + 1):
        fleet.add(key, f"url{key}", 100)
    update(fleet, 0)
    return fleet


def make_dispatcher(limits, rows=100, epochs=None, **options):
    return Dispatcher(limits, Ledger(rows, epochs=epochs), make_fleet(**options), 0, "x")


@pytest.mark.parametrize("rows", [1, 2, 7, 256, 1000])
def test_each_epoch_has_each_row_once(rows):
    ledger = Ledger(rows, epochs=3, seed=1, skipped={1} if rows > 1 else ())
    drawn = [ledger.locate(position) for position in iter(ledger.draw, None)]
    assert sorted(drawn) == [(epoch, row) for epoch in range(3) for row in range(rows) if row != 1]
    assert rows < 7 or [row for epoch, row in drawn if epoch == 0] != [row for epoch, row in drawn if epoch == 1]


def test_the_shuffle_is_the_one_that_checkpoints_rely_on():
    assert [Ledger(512, seed=0).locate(position)[1] for position in range(4)] == [19, 76, 11, 0]


def test_a_returned_row_goes_first_and_is_given_up_after_three_attempts():
    ledger = Ledger(10)
    assert [ledger.draw(), ledger.draw()] == [0, 1]
    assert [(ledger.fail(0), ledger.draw()) for _ in range(3)] == [(False, 0), (False, 0), (True, 2)]
    resumed = Ledger(10, saved=ledger.snapshot(trained={2}))
    assert [resumed.draw(), resumed.draw()] == [1, 3]
    assert resumed.counts == {"trained": 1, "rejected": 0, "failed": 1}


def test_the_bound_holds_with_stragglers_and_none_is_dropped():
    for seed in range(400):
        rng = random.Random(seed)
        limits = Limits(rng.randint(1, 4), rng.randint(0, 3), rng.choice([None, 1, 3]))
        dispatcher, ends, versions, trained, now = make_dispatcher(limits, 23, epochs=2), {}, {}, [], 0
        while True:
            for lease in dispatcher.lease(["w"]):
                ends[lease.id], versions[lease.id] = now + rng.lognormvariate(0, 2), dispatcher.fleet.version
            assert len(ends) <= limits.window
            if batch := dispatcher.take(dispatcher.step + 1):
                if not batch["groups"]:
                    break
                assert all(batch["step"] - 1 - versions[g["id"]] <= limits.max_staleness for g in batch["groups"])
                trained += [(group["epoch"], group["row"]) for group in batch["groups"]]
                update(dispatcher.fleet, batch["step"])
            else:
                now = ends.pop(first := min(ends, key=ends.get))
                dispatcher.hand_in(first, report())
        assert sorted(trained) == [(epoch, row) for epoch in range(2) for row in range(23)]


def test_three_slow_groups_of_the_first_six_are_waited_for_and_trained():
    dispatcher, versions, slow, trained = make_dispatcher(Limits(2, 2, None), 64), {}, [], {}
    while dispatcher.step < 6:
        for lease in dispatcher.lease(["w"]):
            versions[lease.id] = lease.version
            if len(versions) in (1, 3, 5):
                slow.append(lease.id)
            else:
                dispatcher.hand_in(lease.id, report())
        if batch := dispatcher.take(dispatcher.step + 1):
            trained |= {group["id"]: batch["step"] for group in batch["groups"]}
            update(dispatcher.fleet, batch["step"])
        else:  # only once nothing else can happen
            dispatcher.hand_in(slow.pop(), report())
    assert set(list(versions)[:6]) <= trained.keys()
    assert all(step - 1 - versions[lease] <= 2 for lease, step in trained.items())


def test_a_worker_whose_groups_are_all_rejected_does_not_get_every_replacement():
    dispatcher = make_dispatcher(Limits(2, 0, None), 64)
    for _ in range(3):
        for lease in dispatcher.lease(["picky", "plain"]):
            dispatcher.hand_in(lease.id, report() | ({"outcome": "rejected"} if lease.worker == "picky" else {}))
    assert dispatcher.take(1)


def test_handing_in_twice_and_asking_twice_count_once():
    dispatcher = make_dispatcher(Limits(2, 0))
    first, second = dispatcher.lease(["w"])
    dispatcher.hand_in(first.id, report())
    dispatcher.hand_in(first.id, report("failed"))
    assert dispatcher.take(1) is None
    dispatcher.hand_in(second.id, report())
    assert dispatcher.take(1) == dispatcher.take(1)
    assert dispatcher.take(1)["failed_episodes"] == 0
    assert dispatcher.lease(["w"]) == []


def test_tokens_older_than_their_lease_are_not_accepted():
    dispatcher = make_dispatcher(Limits(1, 0))
    update(dispatcher.fleet, 1)
    dispatcher.hand_in(dispatcher.lease(["w"])[0].id, report(oldest=0))
    assert not any(lease.finished for lease in dispatcher.leases.values())


@pytest.mark.parametrize(("outcome", "word"), [("failed", "why"), ("rejected", "rejected")])
@pytest.mark.parametrize("epochs", [None, 1])
def test_a_run_that_gets_nothing_to_train_on_says_so(outcome, word, epochs):
    dispatcher = make_dispatcher(Limits(2, 1), rows=2, epochs=epochs)
    while leases := dispatcher.lease(["w"]):
        for lease in leases:
            dispatcher.hand_in(lease.id, report(outcome))
    assert dispatcher.take(1) is None
    assert word in dispatcher.hopeless


@pytest.mark.parametrize(("routing", "expected"), [("least_load", [2, 2]), ("round_robin", [1, 2])])
def test_routing(routing, expected):
    dispatcher = make_dispatcher(Limits(6, 1, max_concurrent=6), servers=3, routing=routing)
    leases = dispatcher.lease(["a", "b"])
    assert collections.Counter(lease.server for lease in leases) == {1: 2, 2: 2, 3: 2}
    assert collections.Counter(lease.worker for lease in leases) == {"a": 3, "b": 3}
    for lease in leases[1::3]:
        dispatcher.hand_in(lease.id, report())
    assert [lease.server for lease in dispatcher.lease(["a"])] == expected
    assert [dispatcher.route(leases[0].id) for _ in range(3)] == [1, 1, 1]
    moved = dispatcher.route(leases[0].id, avoid="url1")
    assert moved != 1
    assert dispatcher.route(leases[0].id) == moved


def test_a_version_arrives_in_waves_and_a_newcomer_serves_only_once_it_has_it():
    fleet = make_fleet(4)
    fleet.add(5, "url5", 100)
    fleet.aim({"rollback": 0, "number": 1})
    assert (fleet.next_loads(), fleet.next_loads()) == ([1, 2, 5], [])
    assert 5 not in {fleet.route(0, {}) for _ in range(10)}
    for key in (1, 2, 5):
        fleet.loaded(key, key / 100)
    assert {fleet.route(1, {}) for _ in range(10)} == {1, 2, 5}
    assert (fleet.version, fleet.gap_at(1), fleet.next_loads()) == (0, None, [3, 4])
    fleet.loaded(3, 0.0)
    fleet.remove(4)
    assert (fleet.version, fleet.gap_at(1)) == (1, 0.05)


def test_a_server_that_keeps_refusing_is_taken_out_of_rotation():
    fleet = make_fleet(2)
    fleet.aim({"rollback": 0, "number": 1})
    while wave := fleet.next_loads():
        fleet.refused(1) if wave == [1] else fleet.loaded(2, 0.0)
    assert (fleet.version, fleet.all_refuse) == (1, False)
    assert {fleet.route(0, {}) for _ in range(4)} == {2}


def test_weights_of_an_abandoned_future_never_serve():
    fleet = make_fleet()
    update(fleet, 9)
    fleet.enter(1)
    update(fleet, 10)
    assert (fleet.version, fleet.route(0, {})) == (None, None)
    update(fleet, 5, rollback=1)
    assert (fleet.version, fleet.route(5, {})) == (5, 1)
