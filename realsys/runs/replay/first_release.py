"""Reads a step that was saved before there was a `batches/`. Its lines have no episode numbers, masks or images."""

import itertools
from pathlib import Path
from typing import Any, cast

from realsys.config import RunConfig
from realsys.errors import ConfigError
from realsys.protocol import Batch, BatchGroup, PlainEpisode, PlainSample
from realsys.runs.folder.integrity import find_state
from realsys.runs.folder.saved_steps import SavedGroup, SavedStep, read_lines, sample_fields

EARLIER = "these rollouts were saved by an earlier release"


def read_old_step(
    path: Path,
    run: RunConfig,
    journal: dict[str, Any] | None,
    metrics: dict[str, Any] | None,
    checkpoints: dict[int, Path],
) -> SavedStep:
    """`journal` and `metrics` are the step's lines of `ledger.jsonl` and `metrics.jsonl`. They show any gap."""
    if run.own_workflows:
        raise ConfigError(f"{path}: {EARLIER}, which did not say which of a workflow's samples form an episode")
    if run.sampling.is_shaped:
        raise ConfigError(
            f"{path}: {EARLIER}, without the top-p, top-k, penalties or guidance that the loss must apply"
        )
    if not journal or not metrics:
        raise ConfigError(
            f"{path}: {EARLIER}, and can't be checked, since ledger.jsonl or metrics.jsonl lacks the step"
        )
    step, leases, groups, tokens = journal["step"], [], [], 0
    for (epoch, row), lines in itertools.groupby(read_lines(path), lambda each: (each[1]["epoch"], each[1]["row"])):
        episodes = [_episode(line, f"{path}, line {number}") for number, line, _ in lines]
        size = sum(sum(each["samples"][0]["loss_mask"]) for each in episodes)
        leases.append(BatchGroup(id="", worker=[], source="train", epoch=epoch, row=row, tokens=size, times=None))
        groups.append(SavedGroup(episodes, []))
        tokens += size
    if [[x["epoch"], x["row"]] for x in leases] != journal["trained"] or tokens != metrics["completions/tokens"]:
        raise ConfigError(
            f"the rollouts of step {step} are not saved in full: {path} has {tokens} of its "
            f"{metrics['completions/tokens']} tokens, in {len(leases)} of {len(journal['trained'])} groups. Either it "
            "was edited, or the step did not fit in rollout.max_saved_bytes"
        )
    state = find_state(checkpoints[step]) if step in checkpoints else None
    batch = Batch(
        step=step,
        groups=leases,
        ledger=cast(Any, state and state["ledger"]),  # only checkpoints have kept the place in the data
        closed={outcome: journal.get(outcome, []) for outcome in ("rejected", "failed")},
        failed_episodes=metrics.get("rollouts/failed", 0),
        last_step=run.trainer.steps or step,
    )
    return SavedStep({"batch": batch, "resolved": {}}, groups)


def _episode(line: dict[str, Any], where: str) -> PlainEpisode:
    """Without a workflow, each episode is one sample."""
    lengths = {len(line[name]) for name in ("output_ids", "loss_mask", "logprobs", "versions")}
    if len(lengths) > 1 or not line["prompt_ids"] or line["reward"] is None:
        raise ConfigError(f"{where} is damaged: it needs a prompt, a reward, and lists of one length for its output")
    sample = {"text": "", **sample_fields(line), "per_token": {}, "images": [], "shaping": [], "routing": []}
    return {"samples": [cast(PlainSample, sample)], "reward": line["reward"], "metrics": {}}
