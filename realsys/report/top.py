"""`realsys top`. All that comes from the run is put into `Text`, so that rich reads no markup in it."""

import contextlib
import os
import select
import statistics
import sys
import termios
import textwrap
import time
import tty
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from realsys.errors import printable
from realsys.report.bottleneck import Verdict, judge
from realsys.report.learning import Finding, find_problems
from realsys.report.record import Line, Record, is_number
from realsys.runs.status import LIVE

RECENT_STEPS = 20
SHOWN_WAITS, SHOWN_FAULTS, SHOWN_FINDINGS, SHOWN_WARNINGS = 3, 2, 2, 2
LEAST_WORKERS = 5  # the advice is shortened rather than leave the table fewer rows
# The most lines that a note takes, by label, where that is not two.
_FULL_LINES, _BRIEF_LINES = {"learning": 20, "time": 20}, {"waiting": 1, "answer": 1}
_BARS = "▁▂▃▄▅▆▇█"
_TRENDS = {
    "reward": ("reward", ".3f"),
    "eval/reward": ("eval reward", ".3f"),
    "tokens_per_second": ("tokens a second", ",.0f"),
    "staleness/mean": ("staleness", ".1f"),
    "completions/mean_length": ("answer length", ",.1f"),
}
_COLOURS = {"running": "green", "finished": "green", "completed": "dim", "failed": "red", "error": "red", "lost": "red"}


def top(run_dir: Path, interval: float, once: bool) -> None:
    record, console = Record(run_dir), Console(highlight=False)
    status = record.status(ask=True)
    if not once and console.is_terminal and not console.is_dumb_terminal:
        with _single_keys() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
            while status["state"] in (*LIVE, "paused"):
                live.update(view(record, status, console.width, console.height), refresh=True)
                if select.select(keys, [], [], interval)[0] and os.read(keys[0], 64).lower() in (b"q", b""):
                    return
                status = record.status(ask=True)
    console.print(view(record, status, console.width, None))


def view(record: Record, status: dict[str, Any], width: int, height: int | None) -> RenderableType:
    """The whole screen. With a `height`, the table of workers gets the lines that the rest leaves."""
    metrics = record.metrics()
    eval_rows, sample = record.eval_rows(), _latest_sample(record, metrics)
    findings = find_problems(record.config, metrics, eval_rows)
    verdict = judge(record.config, metrics, record.events(), record.changes(), eval_rows, RECENT_STEPS)
    above = [_heading(record, status, verdict), Text(), *_trends(record, metrics, width), Text()]
    for brief in (False, True):
        below = _notes(status, _advice(findings, verdict, brief), record.damage(), sample, brief, width)
        room = height and height - len(above) - len(below) - 2
        if room is None or room >= min(LEAST_WORKERS, len(status["workers"])):
            break
    return Group(*above, _workers(status["workers"], None if room is None else max(3, room), width), Text(), *below)


def _advice(findings: list[Finding], verdict: Verdict | None, brief: bool) -> list[tuple[str, str]]:
    """Labelled notes. `brief` leaves out the evidence, the reasons and the later findings."""

    def to_try(setting: str, reason: str) -> str:
        if not setting:
            return reason
        return f"Try {setting}" if brief else f"Try {setting}: {reason}"

    notes = []
    for each in findings[:SHOWN_FINDINGS] if brief else findings:
        problem = f"{each.title}." if brief else f"{each.title}. {each.evidence}"
        notes.append(("learning", f"{problem} {to_try(each.setting, each.reason)}"))
    if len(findings) > len(notes):
        notes.append(("learning", f"and {len(findings) - len(notes)} more, which --once prints"))
    if verdict:
        notes.append(("time", f"{verdict.finding} {to_try(verdict.setting, verdict.reason)}"))
    return notes


def _notes(
    status: dict[str, Any],
    advice: list[tuple[str, str]],
    damage: list[str],
    sample: str | None,
    brief: bool,
    width: int,
) -> list[Text]:
    """The lines under the table."""
    failed = [worker for worker in status["workers"] if worker.get("error")]
    notes = [("waiting", line) for line in status["waiting"][:SHOWN_WAITS]] + advice
    notes += [("fault", f"{worker['name']}: {_gist(worker['error'])}") for worker in failed[:SHOWN_FAULTS]]
    notes += [("error", _gist(status["error"]))] if status["error"] else []
    notes += [("warning", line) for line in (damage[:SHOWN_WARNINGS] if brief else damage)]
    notes += [("answer", sample)] if sample else []
    lines: list[Text] = []
    for label, text in notes:
        lines += _labelled(label, text, width, (_BRIEF_LINES if brief else _FULL_LINES).get(label, 2))
    return lines


def sparkline(values: list[float], width: int) -> str:
    """Each bar is the mean of its share of the values."""
    count = min(width, len(values))
    means = [statistics.fmean(values[n * len(values) // count : (n + 1) * len(values) // count]) for n in range(count)]
    low, span = min(means), max(means) - min(means)
    return "".join(_BARS[min(7, int((mean - low) / span * 8)) if span else 3] for mean in means)


def _heading(record: Record, status: dict[str, Any], verdict: Verdict | None) -> Text:
    step, steps, state = status["step"], status["steps"], status["state"]
    text = f"  step {step}" + (f" of {steps}" if steps else "")
    if verdict:
        text += f"  {verdict.step_seconds:.1f} s a step"
        if steps and state == "running":
            text += f"  {timedelta(seconds=round(min(1e9, max(0, verdict.step_seconds * (steps - step)))))} left"
    if not status["live"] and state in (*LIVE, "paused", "lost"):
        text += f"  (it can't be reached; this is from {time.time() - status['time']:.0f} s ago)"
    name = printable(record.folder.resolve().name)
    return Text.assemble((name, "bold"), "  ", (printable(state), _COLOURS.get(state, "yellow")), text)


def _trends(record: Record, metrics: list[Line], width: int) -> Iterator[Text]:
    for name, (label, form) in _TRENDS.items():
        if values := [line[name] for line in metrics if line.get(name) is not None]:
            part = max(1, min(RECENT_STEPS, len(values) // 5))
            note = f"mean from {statistics.fmean(values[:part]):{form}} to {statistics.fmean(values[-part:]):{form}}"
            if name == "staleness/mean":
                note = f"oldest {metrics[-1].get('staleness/max', '?')}, limit {record.config.rollout.max_staleness}"
            elif name == "tokens_per_second":
                tokens, seconds = (sum(x.get(key) or 0 for x in metrics) for key in ("completions/tokens", "time/step"))
                note = "last step" + (f"; all steps {tokens / seconds:{form}}" if seconds > 0 else "")
            bars = sparkline(values, max(8, min(60, width - 58)))
            yield Text.assemble(f"{label:<16}", (f"{values[-1]:>9{form}}  ", "bold"), (bars, "cyan"), f"  {note}")


def _workers(workers: list[dict[str, Any]], room: int | None, width: int) -> RenderableType:
    shown = workers
    if room and len(workers) > room:  # those in trouble first, and then the first of each type
        order = sorted(workers, key=lambda x: (x["state"] == "RUNNING", -x["restarts"], int(x["name"].split("/")[-1])))
        names = {worker["name"] for worker in order[: room - 1]}
        shown = [worker for worker in workers if worker["name"] in names]
    several_hosts = len({worker["host"] for worker in workers if worker["host"]}) > 1
    host_column = ["host"] if several_hosts else []
    table = Table(box=None, pad_edge=False, collapse_padding=width < 100, header_style="dim")
    for column in ("worker", *host_column, "state", "restarts", "version", "CPU", "memory", "load"):
        numeric = column in ("restarts", "version", "CPU", "memory")
        table.add_column(column, justify="right" if numeric else "left", no_wrap=column != "load")
    for worker in shown:
        state, version, cpu = worker["state"], worker.get("version"), worker.get("cpu_percent")
        cells = [
            Text(printable(worker["name"])),
            *([Text(printable(worker["host"] or ""))] if several_hosts else []),
            Text(printable(state), _COLOURS.get(state.lower(), "yellow")),
            Text(str(worker["restarts"]), "red" if worker["restarts"] else ""),
            Text("" if version is None else str(version)),
            Text("" if cpu is None else f"{cpu:.0f}%"),
            Text("" if cpu is None else f"{worker['memory_bytes'] / 1e6:,.0f} MB"),
            Text(worker.get("load") or "", no_wrap=True, overflow="ellipsis"),
        ]
        table.add_row(*cells)
    return table if shown is workers else Group(table, Text(f"and {len(workers) - len(shown)} more", "dim"))


def _latest_sample(record: Record, metrics: list[Line]) -> str | None:
    path = record.folder / "rollouts" / f"step_{metrics[-1]['step'] if metrics else 0}.jsonl"
    for number, sample in record.numbered_lines(path, lambda x: isinstance(x["text"], str) and is_number(x["row"])):
        has_reward = is_number(sample.get("reward"))
        if not has_reward and record.config.trainer.needs_reward:
            record.note_damage(path, number)
        reward = f", reward {sample['reward']:g}" if has_reward else ""
        return f"row {sample['row']}{reward}: {sample['text']!r}"
    return None


def _gist(error: str) -> str:
    """An error's first line, and its last, which in a traceback says most."""
    first, *rest = error.strip().split("\n")
    return f"{first} ... {rest[-1].strip()}" if rest else first


def _labelled(label: str, text: str, width: int, most_lines: int) -> Iterator[Text]:
    shown = printable(text[: (most_lines + 2) * width])
    lines = textwrap.wrap(shown, max(20, width - 9), max_lines=most_lines, break_on_hyphens=False)
    for number, line in enumerate(lines):
        margin = label if number == 0 else ""
        yield Text.assemble((f"{margin:<9}", "dim"), line)


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    """Put the terminal in cbreak mode, so that a key needs no Enter. Yields the descriptors to listen on."""
    if not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(keys := sys.stdin.fileno())
    try:
        tty.setcbreak(keys)
        yield [keys]
    finally:
        termios.tcsetattr(keys, termios.TCSADRAIN, before)
