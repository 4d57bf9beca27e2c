"""The metrics of an evaluation, from its answers."""

import collections
import math
import statistics
from typing import Any

from realsys.runs.config import Evaluation

Answer = dict[str, Any]

_ROUNDING = 1e-9  # weights that are meant to add up to 1 may fall just short


def evaluation_metrics(answers: list[Answer], settings: Evaluation) -> dict[str, float]:
    scored, values = [answer for answer in answers if answer["reward"] is not None], collections.defaultdict(list)
    passes = collections.defaultdict(list)
    for answer in scored:
        own = {"reward": answer["reward"], "completions/clipped_ratio": answer["stop_reason"] == "length"}
        for name, value in (answer["metrics"] | own | {"completions/mean_length": answer["tokens"]}).items():
            values[f"eval/{name}"].append(value)
        passes[answer["row"]].append(answer["reward"] >= settings.pass_reward - _ROUNDING)
    for k in settings.reported_k:
        for row in (row for row in passes.values() if len(row) >= k):  # a failed episode is no miss
            values[f"eval/pass@{k}"].append(pass_at(k, len(row), sum(row)))
    return {name: statistics.fmean(each) for name, each in values.items()} | {"eval/failed": len(answers) - len(scored)}


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that one of k samples passes, when they are drawn from these without replacement."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def summary(metrics: dict[str, float], rows: int) -> str:
    parts = {
        name.split("/")[2]: x
        for name, x in metrics.items()
        if name.startswith("eval/rewards/") and name.endswith("/mean")
    }
    detail = f" ({', '.join(f'{name} {value:.3f}' for name, value in parts.items())})" if len(parts) > 1 else ""
    passes = "".join(f", {name[5:]} {x:.3f}" for name, x in metrics.items() if name.startswith("eval/pass@"))
    return (
        f"reward {metrics['eval/reward']:.3f}{detail}{passes} on {rows} prompts; "
        f"{metrics['eval/completions/clipped_ratio']:.0%} of the answers were cut off"
    ) + (f", and {metrics['eval/failed']} failed and are left out" if metrics["eval/failed"] else "")
