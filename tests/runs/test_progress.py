"""What the terminal shows at the end of a run."""

from realsys.config.file import load_config
from realsys.runs.progress import Display
from support.made_up_answers import evaluated
from support.made_up_runs import write_lines


def test_a_resumed_run_ends_with_its_first_and_last_answers(tmp_path, capsys):
    first = [evaluated(0, 0.0, "before"), evaluated(0, 0.5), {"row": 9}, evaluated(1, 0.0, prompt="Since replaced")]
    last = [evaluated(0, 1.0, "after"), evaluated(1, "broke")]
    for step, lines in {0: first, 5: [evaluated(0, 0.5)], 10: last}.items():
        write_lines(tmp_path / "eval" / f"step_{step}.jsonl", lines)
    run = load_config({"model": "m", "data": {"train": "rows.jsonl"}, "reward": "math", "run_dir": str(tmp_path)})
    Display(run).show({"kind": "finished", "step": 10})
    assert capsys.readouterr().out.split("\n\n")[:2] == [
        "\n'Question 0?'\n  step 0   reward 0.00  'before'\n  step 10  reward 1.00  'after'",
        "'Question 1?'\n  step 10  failed",
    ]
