"""Work that the master has the rollout workers do outside the gate: the survey of the data, and evaluation."""

import asyncio
import contextlib
from typing import Any

from realsys.config import RunConfig
from realsys.control.errors import WorkerDied
from realsys.control.panel import Panel
from realsys.protocol import ALWAYS, MANAGER, Peer, RunFailed
from realsys.rollout.eval_metrics import eval_rows, nothing_scored


async def survey(panel: Panel, run: RunConfig) -> dict[str, Any]:
    """Of each dataset: its size, and the rows whose prompts are too long."""
    found = await _survey(panel)
    for name, data in found.items():
        if len(data["skipped"]) == data["rows"]:
            raise RunFailed(
                f"every prompt in {getattr(run.data, name)} is over {data['limit']} tokens, the most that "
                "data.max_prompt_tokens and the model's context allow"
            )
    return found


async def evaluate(panel: Panel, run: RunConfig, data: dict[str, Any]) -> list[dict[str, Any]]:
    """The answers to the evaluation data, in order."""
    rows, answers = eval_rows(run.eval, **data)
    waiting = iter(rows)

    async def ask() -> None:
        for row in waiting:
            answers.extend(await panel.arequest(MANAGER, "evaluate", {"row": row}, timeout=None))

    # Enough to fill the servers, and not so many that training's own requests queue behind a whole dataset.
    width = max(2, run.workers["generation_server"].count * run.server.max_running // run.eval.samples)
    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(width, len(rows))):
            tasks.create_task(ask())
    answers.sort(key=lambda answer: answer["row"])
    if reason := nothing_scored(answers):
        raise RunFailed(reason)
    return answers


async def _survey(panel: Panel) -> Any:
    while True:
        helper = await panel.arequest(MANAGER, "helper", None, None, ALWAYS)
        with contextlib.suppress(WorkerDied):
            return await asyncio.wrap_future(Peer(*helper["peer"]).call(panel, "survey", context=helper["context"]))
