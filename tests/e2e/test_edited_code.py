"""A run whose files are edited and deleted under it, and its resume."""

import pytest

from support.runs import Run, lines
from support.tiny import write_task

REWARDS = """
import pathlib, bonus

def vowels(completions, log_metric, **columns):
    from scale import SCALE
    log_metric("code", bonus.BONUS + SCALE + int(pathlib.Path(__file__).with_name("beside.txt").read_text()))
    return [sum(word in "aeiou" for word in text.split()) / 6 for text in completions]
"""
FILES = {
    "bonus.py": "BONUS = 1",
    "scale.py": "SCALE = 10",
    "beside.txt": "100",
    "unrelated.py": "",
    "accept.py": "import sys\ndef accept(episodes):\n    return print('torch:', 'torch' in sys.modules) or True",
}


@pytest.mark.fresh_interpreters  # it also checks what the rollout worker imports
@pytest.mark.slow
def test_a_run_keeps_its_code_and_a_resume_records_the_change(tmp_path, tiny_model):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    settings = {"rollout": {"should_accept": "accept.py:accept", "max_staleness": 0}, "trainer": {"steps": 100_000}}
    config = write_task(tmp_path, tiny_model, rewards=REWARDS, **settings)
    with Run(config) as run:
        run.wait_until(lambda: "training " in run.output)  # no worker has started yet
        (tmp_path / "bonus.py").write_text("BONUS = 2")
        (tmp_path / "unrelated.py").write_text("x = 1")
        (tmp_path / "rewards.py").write_text("not Python at all")
        for name in ("scale.py", "accept.py"):
            (tmp_path / name).unlink()
        run.reach(1)
        run.replace("rollout_worker/0")
        run.advance(3)
        run.process.terminate()
        run.process.wait(200)
    assert {line["code"] for line in run.metrics if line["step"]} == {111}
    assert "torch: False" in run.output and "torch: True" not in run.output

    for name, text in {"rewards.py": REWARDS, "scale.py": "SCALE = 20", "accept.py": FILES["accept.py"]}.items():
        (tmp_path / name).write_text(text)
    with Run(config) as run:
        run.wait_until(lambda: "training " in run.output)
    changes = [f"module {tmp_path / name}: its content" for name in ("bonus.py", "scale.py")]
    assert [line["changes"] for line in lines(run.folder / "changes.jsonl")] == [changes]
    assert all(change in run.output for change in changes)
