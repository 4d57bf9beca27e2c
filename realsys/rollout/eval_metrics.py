"""The metrics of an evaluation, from its answers."""

import collections
import math
import statistics

from realsys.config import EvalConfig
from realsys.protocol import EvalAnswer

_ROUNDING = 1e-9  # reward weights that are meant to add up to 1 may fall just short


def failed_answers(row: int, samples: int, error: str) -> list[EvalAnswer]:
    """The result lines of a row that failed: one miss for each sample."""
    return [{"row": row, "prompt": None, "reward": None, "error": error} for _ in range(samples)]


def eval_rows(settings: EvalConfig, rows: int, skipped: list[int], limit: int) -> tuple[list[int], list[EvalAnswer]]:
    """Returns the rows to run, and misses for the `skipped` rows, whose prompts are over `limit` tokens."""
    chosen, too_long = range(min(rows, settings.limit or rows)), set(skipped)
    error = f"the prompt is over {limit} tokens"
    misses = [answer for row in skipped if row in chosen for answer in failed_answers(row, settings.samples, error)]
    return [row for row in chosen if row not in too_long], misses


def nothing_scored(answers: list[EvalAnswer]) -> str | None:
    """Why the evaluation has no result, if it has none."""
    if any(answer["reward"] is not None for answer in answers):
        return None
    if errors := [answer["error"] for answer in answers if "error" in answer]:
        return f"every episode of the evaluation failed. The last:\n{errors[-1]}"
    return "every reward gave None for every episode of the evaluation"


def evaluation_metrics(answers: list[EvalAnswer], settings: EvalConfig) -> dict[str, float]:
    """A failed episode is a miss, and counts in each reward's mean as 0 or the lowest value, whichever is less."""
    scored = [answer for answer in answers if answer["reward"] is not None]
    failed = [answer for answer in answers if "error" in answer]
    values, passes = collections.defaultdict(list), collections.defaultdict(list)
    for answer in answers:
        if (reward := answer["reward"]) is None:
            continue
        own = {"reward": reward, "completions/clipped_ratio": answer["stop_reason"] == "length"}
        for name, value in (answer["metrics"] | own | {"completions/mean_length": answer["tokens"]}).items():
            values[name].append(value)
        passes[answer["row"]].append(reward >= settings.pass_reward - _ROUNDING)
    for name, each in values.items():
        if name == "reward" or (name.startswith("rewards/") and name.endswith("/mean")):
            each += [min(0.0, min(each))] * len(failed)
    for answer in failed:
        passes[answer["row"]].append(False)
    for k in settings.reported_k:
        for row in passes.values():  # a row has fewer than k results only where rewards gave None
            values[f"pass@{k}"].append(pass_at(min(k, len(row)), len(row), sum(row)))
    metrics = {f"eval/{name}": statistics.fmean(each) for name, each in values.items()}
    return metrics | {"eval/failed": len(failed), "eval/unscored": len(answers) - len(scored) - len(failed)}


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
    text = (
        f"reward {metrics['eval/reward']:.3f}{detail}{passes} on {rows} prompts; "
        f"{metrics['eval/completions/clipped_ratio']:.0%} of the answers were cut off"
    )
    if failed := metrics["eval/failed"]:
        text += f"; {failed} failed and count as misses"
    if unscored := metrics.get("eval/unscored"):
        text += f"; {unscored} got None from every reward and are left out"
    return text
