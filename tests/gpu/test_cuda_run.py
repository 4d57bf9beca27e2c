"""Whole runs on the simulated GPU, where trainer and server take turns."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from run_support import check_history, train
from support.simulated_cuda import environment
from tiny import write_task

EXAMPLES = Path(__file__).parents[2] / "examples"


def check_fast_paths(run):
    logs = run.output + "".join(path.read_text() for path in (run.folder / "logs").iterdir())
    assert "shares its GPUs" in run.output and "start-up trial" not in logs, logs
    steps = [line for line in run.metrics if line["step"]]
    assert all(line["logprob_gap"] < 1e-4 and line["sampling/sampling_logp_difference/mean"] < 1e-4 for line in steps)
    assert all(line["grad_norm"] > 0 for line in steps)


def test_a_run_takes_every_fast_path_and_trains_on_what_it_sampled(tmp_path, tiny_model):
    settings = {"rollout": {"max_staleness": 0}, "trainer": {"steps": 3}, "server": {"max_running": 8}}
    run = train(write_task(tmp_path, tiny_model, **settings), env=environment())
    check_history(run, rows=64, group_size=4, max_staleness=0)
    check_fast_paths(run)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_quickstart_gives_the_cpu_s_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("run_support.PATIENCE", 900)
    runs = []
    for name, env in (("cpu", None), ("gpu", environment())):
        shutil.copytree(EXAMPLES / "sums", tmp_path / name / "sums")
        config = shutil.copy(EXAMPLES / "sums.yaml", tmp_path / name)
        # Without staleness, no timing decides which version samples a prompt.
        overrides = [f"run_dir={tmp_path / name / 'run'}", "trainer.steps=3", "rollout.max_staleness=0", "eval.limit=8"]
        runs.append(train(Path(config), *overrides, env=env))
    cpu, gpu = runs
    check_fast_paths(gpu)
    for step in (1, 2, 3):
        ours, theirs = (sorted(run.samples[step], key=lambda each: each["row"]) for run in (gpu, cpu))
        assert [each["output_ids"] for each in ours] == [each["output_ids"] for each in theirs]
    for ours, theirs in zip(gpu.metrics[1:], cpu.metrics[1:], strict=True):
        print({name: (ours[name], theirs[name]) for name in ("reward", "grad_norm", "entropy", "logprob_gap")})
        for name in ("reward", "grad_norm", "entropy"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3)
    ours, theirs = (load_file(run.folder / "final" / "model.safetensors") for run in (gpu, cpu))
    assert max((ours[name] - theirs[name]).abs().mean() for name in theirs) < 1e-7  # a step moves a weight by 5e-6
