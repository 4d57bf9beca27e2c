"""Whole runs on the simulated GPU, where trainer and server take turns."""

import collections
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from realsys import Episode, Sample
from realsys.config.file import load_config
from realsys.models.source import find_model
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer
from support.runs import check_history, train
from support.simulated_cuda import environment
from support.tiny import write_task
from support.training import flat, step

EXAMPLES = Path(__file__).parents[2] / "examples"
GAP = "sampling/sampling_logp_difference/mean"


def check_fast_paths(run):
    logs = run.output + "".join(path.read_text() for path in (run.folder / "logs").iterdir())
    assert "shares its GPUs" in run.output and "start-up trial" not in logs, logs
    steps = [line for line in run.metrics if line["step"]]
    assert all(line["logprob_gap"] < 1e-4 and line[GAP] < 1e-4 for line in steps)
    assert all(line["grad_norm"] > 0 for line in steps)


def compare_with_the_cpu(run, model):
    """The CPU trains on the run's own samples. A run of its own would diverge once rounding tipped one draw."""
    settings = load_config(run.folder / "config.yaml")
    policy = Policy(model, torch.float32, torch.device("cpu"), settings.trainer)
    trainer, original = Trainer(policy, settings.trainer, {"train": settings.sampling}), flat(policy.weights.values())
    for line in (line for line in run.metrics if line["step"]):
        groups = collections.defaultdict(list)
        for saved in run.samples[line["step"]]:
            fields = {name: saved[name] for name in ("prompt_ids", "output_ids", "loss_mask", "logprobs", "versions")}
            groups[saved["row"]].append(Episode([Sample(**fields, stop_reason="stop")], saved["reward"]))
        metrics = step(trainer, list(groups.values()))
        print({name: (line[name], metrics[name]) for name in ("grad_norm", "entropy", GAP)})
        assert metrics[GAP] < 1e-4  # between the GPU's server and the CPU's trainer
        assert all(line[name] == pytest.approx(metrics[name], rel=1e-4) for name in ("grad_norm", "entropy"))
    saved = load_file(run.folder / "final" / "model.safetensors")
    ours, theirs = flat(saved[name] for name in policy.weights), flat(policy.weights.values())
    print(difference := (ours - theirs).norm() / (theirs - original).norm())
    assert difference < 0.01


def test_a_run_takes_every_fast_path_and_trains_on_what_it_sampled(tmp_path, tiny_model):
    settings = {"rollout": {"max_staleness": 0}, "trainer": {"steps": 3}, "server": {"max_running": 8}}
    run = train(write_task(tmp_path, tiny_model, **settings), env=environment())
    check_history(run, rows=64, group_size=4, max_staleness=0)
    check_fast_paths(run)
    compare_with_the_cpu(run, tiny_model)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_quickstart_gives_the_cpu_s_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("support.runs.PATIENCE", 900)
    shutil.copytree(EXAMPLES / "sums", tmp_path / "sums")
    config = Path(shutil.copy(EXAMPLES / "sums.yaml", tmp_path))
    overrides = [f"run_dir={tmp_path / 'run'}", "trainer.steps=3", "rollout.max_staleness=0", "eval.limit=8"]
    run = train(config, *overrides, "dtype=float32", env=environment())
    check_fast_paths(run)
    compare_with_the_cpu(run, find_model(load_config(config).model))
