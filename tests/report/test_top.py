import io

from rich.console import Console

from realsys.cli import main
from realsys.report.record import Record
from realsys.report.top import sparkline, view
from realsys.runs.folder.timeline import Timeline
from realsys.runs.status import ask_status
from support.made_up_runs import sample_line, step_line, write_lines, write_run

TRICKS = "[bold]x[/nothing]\x1b]0;title\x07 :smile:"


def worker(name, state="RUNNING", restarts=0, error=None):
    return {"name": name, "state": state, "pid": 1, "host": "here", "restarts": restarts, "error": error}


def test_what_a_model_or_a_worker_wrote_stays_text(tmp_path, capsys):
    status = {"state": "failed", "error": TRICKS, "waiting": [TRICKS], "workers": [worker("w/0", "ERROR", 1, TRICKS)]}
    run = write_run(tmp_path / "run", [step_line(1)], rollouts={1: [sample_line(TRICKS)]}, status=status)
    assert main(["top", str(run)]) == 0
    shown = capsys.readouterr().out
    assert shown.count("[bold]x[/nothing]\\x1b]0;title\\x07 :smile:") == 4 and "\x1b" not in shown


def test_a_thousand_workers_fit_the_screen_with_those_in_trouble_shown(tmp_path):
    workers = [worker(f"generation_server/{n}", "LOST" if n == 777 else "RUNNING") for n in range(1000)]
    status = {"workers": [*workers, worker("model_worker/0")], "waiting": ["long " * 99] * 9}
    faults = {"loss": None, "frac_reward_zero_std": 1, "completions/clipped_ratio": 1}
    run = write_run(tmp_path / "run", [step_line(n) | faults for n in range(1, 200)], status=status)
    console = Console(file=io.StringIO(), width=80)
    console.print(view(Record(run), ask_status(run), 80, 24))
    shown = console.file.getvalue()
    assert len(shown.splitlines()) <= 24
    assert "generation_server/777 LOST" in shown and "model_worker/0" in shown and " more" in shown
    assert "The loss was not finite. Try trainer.lr=5e-07" in shown


def test_a_trend_keeps_its_shape_at_any_width():
    assert sparkline(list(range(8)), 40) == sparkline(list(range(8000)), 8) == "▁▂▃▄▅▆▇█"
    assert sparkline([2.0, 2.0], 40) == "▄▄"


def test_a_reader_follows_the_metrics_through_half_lines_and_a_rollback(tmp_path):
    record = Record(write_run(tmp_path / "run", [step_line(1), step_line(2)]))
    path = record.folder / "metrics.jsonl"
    for part, steps in (('{"step"', [1, 2]), (": 3}\n", [1, 2, 3])):
        with open(path, "a") as file:
            file.write(part)
        assert [line["step"] for line in record.metrics()] == steps
    write_lines(path, again := [step_line(1), *(step_line(n, wait=7) for n in (2, 3, 4))])
    assert record.metrics() == again


def test_a_timeline_goes_on_after_a_line_that_a_crash_cut_short(tmp_path):
    run = write_run(tmp_path / "run", [], [{"kind": "start", "time": 0}])
    with open(run / "timeline.jsonl", "a") as file:
        file.write('{"kind": "tr')
    Timeline(run)
    assert [event["kind"] for event in Record(run).events()] == ["start", "start"]


def test_the_speed_says_which_steps_it_covers(tmp_path, capsys):
    lines = [
        step_line(n) | {"time/step": seconds, "tokens_per_second": 64 / seconds} for n, seconds in ((1, 7), (2, 1))
    ]
    assert main(["top", str(write_run(tmp_path / "run", lines))]) == 0
    assert "last step; all steps 16" in capsys.readouterr().out
