"""A run's state, curves and timeline, in the form in which the page draws them."""

import collections
import math
from typing import Any

from realsys.masking import mask_values
from realsys.report.bottleneck import judge
from realsys.report.learning import find_problems, skipped_steps
from realsys.report.record import Line, Record

GAP_SECONDS = 2.0  # stands for the time between two starts of a run, however long that was


def summarise(record: Record) -> dict[str, Any]:
    metrics, events = record.metrics(), record.events()
    status, eval_rows = record.status(), record.eval_rows()
    verdict = judge(record.config, metrics, events, record.changes(), eval_rows)
    names = dict.fromkeys(name for line in metrics for name in line)
    return {
        **{key: status[key] for key in ("state", "steps")},
        "error": mask_values(status["error"]),  # a folder of format 1 has its errors unmasked
        "curves": {"step": []} | {name: [rounded(line.get(name)) for line in metrics] for name in names},
        "gaps": _gaps(metrics),
        "verdict": verdict and verdict._asdict(),
        "findings": [finding._asdict() for finding in find_problems(record.config, metrics, eval_rows)],
        "skipped": skipped_steps(metrics),
        "timeline": _timeline(events),
    }


def rounded(value: Any, digits: int = 5) -> float | None:
    """Round to `digits` significant digits, since most of a report's bytes are numbers."""
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def _gaps(metrics: list[Line]) -> dict[str, list[int]]:
    """For each metric, the indices of the lines where it was not finite, as opposed to not measured."""
    gaps = collections.defaultdict(list)
    for index, line in enumerate(metrics):
        for name, value in line.items():
            if value is None and name != "logprob_gap":  # that one is null until the version has reached the servers
                gaps[name].append(index)
    return gaps


def _timeline(events: list[Line]) -> dict[str, Any]:
    """Times count from the first start. Spans are by kind, as a flat list of start, seconds and step."""
    spans, marks = collections.defaultdict[str, list[float]](list), []
    origin, end, lost = events[0]["time"] if events else 0.0, 0.0, _lost(events)
    for number, event in enumerate(events):
        if event["kind"] == "start" and number:
            origin = event["time"] - end - GAP_SECONDS
        start = round(max(0.0, event["time"] - origin), 3)
        end = max(end, start + event.get("seconds", 0))
        if "seconds" in event:
            spans["lost" if number in lost else event["kind"]] += start, event["seconds"], event["step"]
        else:
            marks.append(event | {"at": start} | {key: mask_values(event[key]) for key in event.keys() & {"error"}})
    return {"spans": spans, "marks": marks, "end": end}


def _lost(events: list[Line]) -> set[int]:
    """The indices of the `train` events whose steps were repeated after a rollback."""
    lost, redone = set(), math.inf
    for number, event in reversed(list(enumerate(events))):
        if event["kind"] == "train":
            if event["step"] >= redone:
                lost.add(number)
            redone = min(redone, event["step"])
    return lost
