import collections
import json
import random

import pytest

from realsys.config.base import FunctionConfig
from realsys.dispatch.curriculum import Curriculum
from realsys.dispatch.dispatcher import Dispatcher
from realsys.dispatch.gate import Limits
from realsys.dispatch.ledger import Ledger, migrated
from realsys.dispatch.row_order import Mixture, SourceRows
from realsys.dispatch.server_pool import ServerPool
from realsys.errors import ConfigError


def random_sources(rng, weighted):
    sources = {}
    for name in "abcd"[: rng.randint(1, 4)]:
        rows = rng.randint(2, 30)
        weight = rng.choice([None, 0, 0.5, 3] if sources else [2]) if weighted else None
        sources[name] = SourceRows(
            rows, frozenset(rng.sample(range(rows), rng.randint(0, 1))), weight, rng.choice([None, 1])
        )
    return sources


def drain(ledger, count=10**6):
    return [ledger.places[position] for _, position in zip(range(count), iter(ledger.draw, None), strict=False)]


def through_json(snapshot):
    return json.loads(json.dumps(snapshot))


def test_without_weights_each_epoch_has_each_row_of_each_source_once():
    for seed in range(100):
        sources = random_sources(random.Random(seed), weighted=False)
        rows = sorted((row, name) for name, x in sources.items() for row in range(x.rows) if row not in x.skipped)
        drawn = drain(Ledger(Mixture(sources, epochs=2)))
        assert sorted(drawn[: len(rows)]) == [(0, *each) for each in rows]
        assert sorted(drawn[len(rows) :]) == [(1, *each) for each in rows]


def test_with_weights_every_stretch_has_the_shares_and_no_row_repeats_within_a_pass():
    for seed in range(100):
        sources = random_sources(rng := random.Random(seed), weighted=True)
        weights = {name: 1 if each.weight is None else each.weight for name, each in sources.items()}
        drawn = drain(Ledger(Mixture(sources, epochs=9)))
        assert (
            len(set(drawn)) == len(drawn) == 9 * sum(x.rows - len(x.skipped) for x in sources.values() if x.weight != 0)
        )
        stretch = drawn[(start := rng.randrange(len(drawn))) : start + 16]
        counts = collections.Counter(place.source for place in stretch)
        for name, weight in weights.items():
            assert abs(counts[name] - len(stretch) * weight / sum(weights.values())) < (2 if weight else 1)
            epochs = [place.epoch for place in drawn if place.source == name]
            assert epochs == [number // sources[name].usable for number in range(len(epochs))]


def test_a_resume_at_any_point_draws_what_the_run_would_have():
    for seed in range(200):
        sources = random_sources(rng := random.Random(seed), weighted=seed % 2)
        whole, ledger = drain(Ledger(Mixture(sources, 3))), Ledger(Mixture(sources, 3))
        first = drain(ledger, rng.randrange(len(whole)))
        trained = [position for position in range(len(first)) if rng.random() < 0.7]
        saved = through_json(ledger.snapshot(trained))
        rest = drain(Ledger(Mixture(sources, 3, saved["order"]), saved))
        assert rest == [place for position, place in enumerate(whole) if position not in trained]


def test_new_weights_hold_from_the_resume_on():
    ledger = Ledger(Mixture({"a": SourceRows(500, weight=9), "b": SourceRows(500, weight=1)}, None))
    saved = ledger.snapshot(range(len(drain(ledger, 100))))
    sources = {"a": SourceRows(500, weight=1), "b": SourceRows(500, weight=1)}
    assert drain(Ledger(Mixture(sources, None, saved["order"]), saved), 4) == [
        (0, 90, "a"),
        (0, 10, "b"),
        (0, 91, "a"),
        (0, 11, "b"),
    ]


def test_a_ledger_of_format_1_goes_on_with_the_same_rows():
    sources = {"train": SourceRows(512, seed=5)}  # the saved seed counts, and its order begins 19, 76, 11, 0
    old = {"seed": 0, "cursor": 2, "waiting": [[1, 2]], "counts": {"trained": 1, "rejected": 0, "failed": 0}}
    saved = migrated(old, sources)
    ledger = Ledger(Mixture(sources, 1, saved["order"]), saved)
    assert ledger.attempts == {1: 2}
    drawn = [place.row for place in drain(ledger)]
    assert drawn[:3] == [76, 11, 0] and sorted([19, *drawn]) == list(range(512))


class Lowest:
    """Chooses a row by all that it has been told, so that any update that is lost or repeated changes the order."""

    def __init__(self, rows, fault=None):
        self.rows, self.fault, self.state = rows, fault, {"draws": 0, "told": []}

    def next_row(self):
        self.state["draws"] += 1
        numbers = list(self.rows["a"])
        return self.fault or ("a", numbers[(self.state["draws"] + 7 * len(self.state["told"])) % len(numbers)])

    def update(self, source, number, rewards):
        self.state["told"].append([self.rows[source][number]["n"], rewards])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def dispatcher_for(order, saved=None, step=0, staleness=1):
    pool = ServerPool()
    pool.add("s", "s", 100)
    pool.set_rollback(0)
    dispatcher = Dispatcher(Limits(2, staleness), Ledger(order, saved), pool, step, "x")
    dispatcher.set_workers(["w"])
    return dispatcher


def play(dispatcher, steps, outcome=lambda place: "finished"):
    """The batches of that many more steps, or of those before a fatal error."""
    batches, pool = [], dispatcher.server_pool
    while len(batches) < steps and not dispatcher.fatal_error:
        if batch := dispatcher.take(dispatcher.step + 1):
            batches.append(through_json(batch))
            continue
        pool.set_target({"rollback": 0, "number": dispatcher.step})
        for server in pool.next_loads():
            pool.loaded(server, 0)
        for lease in dispatcher.lease():
            place = dispatcher.ledger.places[lease.position]
            report = {"outcome": outcome(place), "oldest": None, "failed_episodes": 0, "error": "broken"}
            dispatcher.hand_in(lease.id, report | {"rewards": [place.row / 2]})
    return batches


def curriculum(saved=None, **args):
    settings, sources = FunctionConfig(path=f"{__name__}:Lowest", args=args), {"a": SourceRows(6, frozenset({2}))}
    return Curriculum(settings, sources, lambda name, row: {"n": row}, 0, None, saved and saved["order"])


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_sampler_is_told_of_each_draw_once_also_across_a_resume(staleness):
    def outcome(place):
        return "rejected" if place.row == 3 else "finished"

    whole = play(dispatcher_for(curriculum(), staleness=staleness), 12, outcome)
    saved = whole[4]["ledger"]
    resumed = whole[:5] + play(dispatcher_for(curriculum(saved), saved, 5, staleness), 7, outcome)
    for batches in (whole, resumed):
        closed = [[x["epoch"], x["row"], "a"] for batch in batches for x in batch["groups"]]
        closed += [entry for batch in batches for entry in batch["closed"]["rejected"]]
        assert len(closed) == len(set(map(tuple, closed))) > 24
        last = batches[-1]["ledger"]
        order = curriculum(last)
        Ledger(order, last)
        assert sorted(json.loads(order.state()["sampler"])["told"]) == sorted([row, [row / 2]] for _, row, _ in closed)
    if not staleness:
        assert [[x["row"] for x in batch["groups"]] for batch in resumed] == [
            [x["row"] for x in batch["groups"]] for batch in whole
        ]


def test_a_run_that_gains_or_loses_its_sampler_repeats_no_prompt_of_an_epoch():
    sources, saved, drawn = {"a": SourceRows(6, frozenset({2}))}, None, []
    for with_sampler in (False, True, True, False, True):
        ledger = Ledger(curriculum(saved) if with_sampler else Mixture(sources, None, saved and saved["order"]), saved)
        drawn += drain(ledger, 8)
        saved = through_json(ledger.snapshot(list(ledger.attempts)))
    assert len(set(drawn)) == 40


@pytest.mark.parametrize("fault", [["a", 2], ["a", 6], ["b", 0], ["a", 1.0], 3])
def test_a_sampler_that_names_no_usable_row_ends_the_run(fault):
    assert not play(dispatcher := dispatcher_for(curriculum(fault=fault)), 1)
    assert "next_row should return (source, number), with a source of a" in dispatcher.fatal_error


def test_a_sampler_is_not_given_the_state_of_another_class():
    ledger = Ledger(curriculum())
    saved = ledger.snapshot(range(len(drain(ledger, 3))))
    assert json.loads(curriculum(saved).state()["sampler"])["draws"] == 3
    saved["order"]["sampler_class"] = "Other"
    assert json.loads(curriculum(saved).state()["sampler"])["draws"] == 0


def test_a_sampler_with_unknown_args_is_refused():
    with pytest.raises(ConfigError, match=r"args don't fit Lowest.*flaut"):
        curriculum(flaut=1)


def test_a_source_whose_rows_all_fail_ends_the_run_although_the_other_works():
    dispatcher = dispatcher_for(Mixture({"good": SourceRows(90), "bad": SourceRows(10)}, None))
    assert 0 < len(play(dispatcher, 100, lambda place: "failed" if place.source == "bad" else "finished")) < 100
    assert dispatcher.fatal_error.startswith("in the source bad, every episode of the last 12 groups failed")
