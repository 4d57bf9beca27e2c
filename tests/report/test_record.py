"""Whatever is wrong with a line of a run's files, `report` and `top` show the rest and name the line."""

import copy
import json
import random

import pytest

from realsys.cli import main
from realsys.report.record import Record
from realsys.report.summary import summarise
from realsys.report.top import view
from realsys.runs.folder.run_folder import RunFolder
from support.made_up_runs import sample_line, step_line, write_lines, write_run

GONE = object()
WRONG = [GONE, None, float("nan"), float("inf"), 1e300, 10**400, 1e99, -1, 0, "7", "\ud800", [], [1], {}, True]
LEARNING = {"loss": 0.1, "entropy": 1, "frac_reward_zero_std": 1, "eval/reward": 0.5, "skipped_updates": 0}
LEARNING |= {"completions/clipped_ratio": 1, "logprob_gap": 0.1, "eval/completions/mean_length": 5}
WORKER = {"name": "w/0", "state": "ERROR", "pid": 1, "host": "here", "restarts": 0, "error": "it was killed"}


@pytest.fixture
def run(tmp_path):
    metrics = [step_line(n, time_reward=1, time_reward_queue=0.5, time_eval=1) | LEARNING for n in range(1, 9)]
    events = [
        {"kind": "start", "time": 0, "format_version": 1},
        {"kind": "scale", "time": 0, "worker": "w", "count": 2},
    ]
    events += [
        {"kind": "fault", "time": 0, "worker": "w/0", "error": "x"},
        {"kind": "recovery", "time": 0, "worker": "w/0"},
    ]
    events += [{"kind": kind, "time": n, "seconds": 0.5, "step": n} for n in range(1, 9) for kind in ("batch", "train")]
    rollouts, data = {8: [sample_line("first"), sample_line("second")]}, {"train": "a.jsonl", "eval": "b.jsonl"}
    run = write_run(tmp_path / "run", metrics, events, rollouts, {"workers": [WORKER]}, data=data)
    write_lines(run / "changes.jsonl", [{"after_step": n, "changes": ["trainer.steps: 1 -> 2"]} for n in (1, 2)])
    answer = {"prompt": "?", "reward": 1.0, "text": "a", "stop_reason": "stop", "tokens": 1, "metrics": {}}
    write_lines(run / "eval" / "step_8.jsonl", [answer | {"row": n} for n in range(2)])
    return run


def change(path, number, key, value):
    lines = [json.loads(text) for text in path.read_text().splitlines()]
    lines[number - 1] = {k: v for k, v in (lines[number - 1] | {key: value}).items() if v is not GONE}
    write_lines(path, lines)


@pytest.mark.parametrize(
    ("name", "number", "key", "value"),
    [
        ("metrics.jsonl", 4, "reward", None),
        ("metrics.jsonl", 4, "entropy", float("nan")),
        ("metrics.jsonl", 4, "time/wait", GONE),
        ("metrics.jsonl", 4, "time/step", "1"),
        ("timeline.jsonl", 7, "seconds", GONE),
        ("timeline.jsonl", 3, "worker", []),
        ("changes.jsonl", 1, "changes", "text"),
        ("rollouts/step_8.jsonl", 1, "reward", None),
        ("eval/step_8.jsonl", 2, "row", GONE),
        ("status.json", 1, "workers", GONE),
    ],
)
def test_a_damaged_field_is_named_and_costs_no_step(run, capsys, name, number, key, value):
    change(run / name, number, key, value)
    assert main(["top", str(run)]) == 0
    assert f"{name}, line {number} is damaged" in capsys.readouterr().out
    assert main(["report", str(run), "--max-tokens", "0"]) == 0
    assert f"{name}, line {number} is damaged" in capsys.readouterr().out or name.startswith("rollouts")
    assert [line["completions/tokens"] for line in Record(run).metrics()] == [64] * 8


def test_no_value_in_any_field_stops_the_summary_or_top(run):
    rng, intact = random.Random(0), Record(run)
    paths = [*sorted(run.rglob("*.jsonl")), run / "status.json", *[run / "metrics.jsonl", run / "timeline.jsonl"] * 2]
    texts = {path: path.read_text() for path in paths}
    for _ in range(60):
        for path, text in texts.items():
            path.write_text(text)
        for path in paths:
            lines = path.read_text().splitlines()
            number = rng.randrange(len(lines))
            change(path, number + 1, rng.choice(list(json.loads(lines[number]))), rng.choice(WRONG))
        record = copy.deepcopy(intact)  # which saves reading the config
        json.dumps(summarise(record), allow_nan=False)
        view(record, record.status(ask=True), 80, 24)
        assert len(record.metrics()) >= 5


def test_a_step_that_is_out_of_order_or_repeated_hides_no_other(run):
    write_lines(run / "metrics.jsonl", [step_line(n) for n in (1, 3, 2, 3, 4.0)])
    record = Record(run)
    assert [line["step"] for line in record.metrics()] == [1, 2, 3, 4]
    assert record.damage() == ["metrics.jsonl, line 3 is damaged, as is line 4. The rest is shown"]


def test_an_unfinished_last_line_is_damage_only_once_the_run_has_ended(run):
    with open(run / "metrics.jsonl", "a") as file:
        file.write('{"step": 9, "rew')
    record = Record(run)
    with RunFolder(run).held():
        assert len(record.metrics()) == 8 and record.damage() == []
    assert len(record.metrics()) == 8 and "line 9 is damaged" in record.damage()[0]
