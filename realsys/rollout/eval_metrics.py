"""The rows that an evaluation asks, and its metrics from their answers."""

import collections
import math
import statistics

from realsys.config import DataSource, EvalConfig
from realsys.protocol import DataSurvey, EvalAnswer

PASS_ROUNDING = 1e-9  # reward weights that are meant to add up to 1 may fall just short


def failed_answers(row: int, samples: int, error: str) -> list[EvalAnswer]:
    """The result lines of a row that failed: one miss for each sample."""
    return [{"row": row, "prompt": None, "reward": None, "error": error} for _ in range(samples)]


class EvalPlan:
    """The `rows` to ask, as (`DataSource.key`, number), and the answers so far. A prompt that is too long is a miss."""

    def __init__(self, settings: EvalConfig, sources: list[DataSource], data: dict[str, DataSurvey]) -> None:
        self._sources = {source.key: source for source in sources}
        self._answers: dict[str, list[EvalAnswer]] = {key: [] for key in self._sources}
        self.rows: list[tuple[str, int]] = []
        for key in self._sources:
            size, too_long = data[key]["rows"], set(data[key]["skipped"])
            error = f"the prompt is over {data[key]['limit']} tokens"
            for row in range(min(size, settings.limit or size)):
                if row in too_long:
                    self.add(key, failed_answers(row, settings.samples, error))
                else:
                    self.rows.append((key, row))

    def add(self, key: str, answers: list[EvalAnswer]) -> None:
        for answer in answers if self._sources[key].is_named else ():
            answer["source"] = self._sources[key].name
        self._answers[key] += answers

    def answers(self) -> list[EvalAnswer]:
        return [answer for of_set in self._answers.values() for answer in sorted(of_set, key=lambda x: x["row"])]


def by_set(answers: list[EvalAnswer]) -> dict[str | None, list[EvalAnswer]]:
    """The answers by the name of their evaluation set, or under None if the sets have no names."""
    found = collections.defaultdict(list)
    for answer in answers:
        found[answer.get("source")].append(answer)
    return found


def nothing_scored(answers: list[EvalAnswer]) -> str | None:
    """Why an evaluation set has no result, if one has none."""
    for name, of_set in by_set(answers).items():
        if any(answer["reward"] is not None for answer in of_set):
            continue
        which = f"the evaluation {name}" if name else "the evaluation"
        if errors := [answer["error"] for answer in of_set if "error" in answer]:
            return f"every episode of {which} failed. The last:\n{errors[-1]}"
        return f"every reward gave None for every episode of {which}"
    return None


def evaluation_metrics(answers: list[EvalAnswer], settings: EvalConfig) -> dict[str, float]:
    """Named sets each have their own metrics. The overall ones then weigh each set equally, whatever its size."""
    sets = {name: _metrics_of_set(of_set, settings) for name, of_set in by_set(answers).items()}
    if None in sets:
        return {f"eval/{metric}": value for metric, value in sets[None].items()}
    averaged = ["reward", "completions/clipped_ratio", "completions/mean_length"]
    averaged += [f"pass@{k}" for k in settings.reported_k]
    metrics = {f"eval/{metric}": statistics.fmean(each[metric] for each in sets.values()) for metric in averaged}
    metrics |= {f"eval/{metric}": sum(each[metric] for each in sets.values()) for metric in ("failed", "unscored")}
    return metrics | {f"eval/{name}/{metric}": value for name, each in sets.items() for metric, value in each.items()}


def _metrics_of_set(answers: list[EvalAnswer], settings: EvalConfig) -> dict[str, float]:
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
        passes[answer["row"]].append(reward >= settings.pass_reward - PASS_ROUNDING)
    for name, each in values.items():
        if name == "reward" or (name.startswith("rewards/") and name.endswith("/mean")):
            each += [min(0.0, min(each))] * len(failed)
    for answer in failed:
        passes[answer["row"]].append(False)
    for k in settings.reported_k:
        for row in passes.values():  # a row has fewer than k results only where rewards gave None
            values[f"pass@{k}"].append(pass_at(min(k, len(row)), len(row), sum(row)))
    metrics = {name: statistics.fmean(each) for name, each in values.items()}
    return metrics | {"failed": len(failed), "unscored": len(answers) - len(scored) - len(failed)}


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that one of k samples passes, when they are drawn from these without replacement."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def summary(answers: list[EvalAnswer], settings: EvalConfig) -> list[str]:
    """A line for each evaluation set."""
    return [
        (f"{name}: " if name else "") + _describe(_metrics_of_set(of_set, settings), len({x["row"] for x in of_set}))
        for name, of_set in by_set(answers).items()
    ]


def _describe(metrics: dict[str, float], rows: int) -> str:
    parts = {
        name.split("/")[1]: x for name, x in metrics.items() if name.startswith("rewards/") and name.endswith("/mean")
    }
    detail = f" ({', '.join(f'{name} {value:.3f}' for name, value in parts.items())})" if len(parts) > 1 else ""
    passes = "".join(f", {name} {x:.3f}" for name, x in metrics.items() if name.startswith("pass@"))
    text = (
        f"reward {metrics['reward']:.3f}{detail}{passes} on {rows} prompts; "
        f"{metrics['completions/clipped_ratio']:.0%} of the answers were cut off"
    )
    if failed := metrics["failed"]:
        text += f"; {failed} failed and count as misses"
    if unscored := metrics["unscored"]:
        text += f"; {unscored} got None from every reward and are left out"
    return text
