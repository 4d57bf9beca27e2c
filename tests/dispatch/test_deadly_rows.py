"""Rows that kill the rollout worker's process, on the dispatcher."""

import json
import random

import pytest

from realsys.dispatch.dispatcher import MAX_FIRST_ROW_DEATHS, Dispatcher
from realsys.dispatch.gate import Limits
from realsys.dispatch.server_pool import ServerPool
from support.ledgers import make_ledger

FINISHED = {"outcome": "finished", "oldest": None, "failed_episodes": 0, "error": None}


def make_dispatcher(limits, ledger):
    server_pool = ServerPool()
    server_pool.set_rollback(0)
    server_pool.add(1, "url", 100)
    server_pool.set_target({"rollback": 0, "number": 0})
    server_pool.loaded(*server_pool.next_loads(), 0.0)
    return Dispatcher(limits, ledger, server_pool, 0, "x")


@pytest.mark.parametrize("seed", range(100))
def test_training_and_evaluation_share_workers_and_only_the_deadly_rows_are_given_up(seed):
    rng = random.Random(seed)
    rows, workers = rng.choice([5, 40, 300]), list("abc"[: rng.randint(1, 3)])
    deadly = {("train", rng.randrange(rows)), ("eval", rng.randrange(20))}
    dispatcher = make_dispatcher(Limits(rows, 0), make_ledger(rows, epochs=1))
    jobs = [dispatcher.eval_rows.add("eval", row) for row in range(20)]
    running, missed, answered, deaths = {}, [], [], 0
    while not (batch := dispatcher.take(1)) or len(missed + answered) < len(jobs):
        dispatcher.set_workers(workers)
        running |= {("eval", job.row): job for job in dispatcher.eval_rows.start()}
        running |= {("train", lease.position): lease for lease in dispatcher.lease()}
        job = running.pop(key := rng.choice(list(running)))
        if key in deadly:
            running = {key: each for key, each in running.items() if each.worker != job.worker}
            loss = dispatcher.lose(job.worker)
            missed, deaths = missed + [each.row for each in loss.eval_rows], deaths + 1
            assert loss.blamed_on_rows or deaths > MAX_FIRST_ROW_DEATHS
        elif key[0] == "eval":
            assert dispatcher.end_eval_row(job, job.worker)
            answered.append(job.row)
        else:
            dispatcher.hand_in(job.id, FINISHED)
    assert {("train", row) for _, row in batch["closed"]["failed"]} | {("eval", row) for row in missed} == deadly
    assert (len(batch["groups"]), len(answered)) == (rows - 1, 19)
    assert deaths <= 12


def test_deaths_are_counted_across_a_resume():
    saved, deaths = None, 0
    while not saved or not saved["counts"]["failed"]:
        dispatcher = make_dispatcher(Limits(4, 0), make_ledger(4, epochs=1, saved=saved))
        dispatcher.set_workers(["a"])
        assert dispatcher.lease()[0].position == 0
        dispatcher.lose("a")
        saved, deaths = json.loads(json.dumps(dispatcher.ledger.snapshot())), deaths + 1
        assert deaths <= 4
    assert saved["waiting"] == [[row, 0, 0, row, "train"] for row in (1, 2, 3)]


def test_a_worker_that_dies_on_every_row_soon_uses_up_its_restarts():
    dispatcher, blamed_on_rows = make_dispatcher(Limits(64, 0), make_ledger(1000)), []
    for _ in range(MAX_FIRST_ROW_DEATHS + 1):
        dispatcher.set_workers(["a"])
        dispatcher.lease()
        blamed_on_rows.append(dispatcher.lose("a").blamed_on_rows)
    assert blamed_on_rows == [True] * MAX_FIRST_ROW_DEATHS + [False]


def test_an_outage_that_ends_the_run_costs_no_attempt():
    dispatcher = make_dispatcher(Limits(1, 0), make_ledger(4))
    dispatcher.set_workers(["a"])
    dispatcher.hand_in(dispatcher.lease()[0].id, FINISHED | {"outcome": "outage", "error": "down"})
    assert (dispatcher.fatal_error, dispatcher.ledger.snapshot()["waiting"]) == ("down", [[0, 0, 0, 0, "train"]])
