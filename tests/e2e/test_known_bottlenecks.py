"""The report names the part that was made slow. benchmarks/advice.py measures whether its advice helps."""

import pytest

from realsys.report.record import Record
from realsys.report.summary import summarise
from support.bottlenecks import CASES, slow_run
from support.runs import train

OWN_LANES = {"filter": {"filter"}, "environment": {"workflow"}}
OWN_LANES |= {name: {"sleep", "wake_up"} for name in CASES if name.startswith("colocated")}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_part_that_was_made_slow_is_named_and_has_its_own_lane(tmp_path, tiny_model, name):
    with slow_run(name, tmp_path, tiny_model, steps=11) as config:
        summary = summarise(record := Record(train(config).folder))
    verdict, spans = summary["verdict"], summary["timeline"]["spans"]
    assert (verdict["bottleneck"], verdict["setting"].partition("=")[0]) == CASES[name][1:], verdict
    assert spans.keys() & {"filter", "workflow", "sleep", "wake_up"} == OWN_LANES.get(name, set())
    if name in ("filter", "environment"):
        assert min(spans[CASES[name].bottleneck][1::3]) >= 1  # the seconds that it sleeps
    assert record.damage() == []
