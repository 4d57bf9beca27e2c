"""Work that the master has the rollout workers do outside the gate: the survey of the data, and evaluation."""

import asyncio
import contextlib
import itertools
from typing import Any

from realsys.control.errors import WorkerDied
from realsys.control.panel import Panel
from realsys.runs.config import RunConfig
from realsys.runs.peers import ALWAYS, MANAGER, Peer, RunFailed

ANSWERS_PER_CALL = 16


async def survey(panel: Panel, run: RunConfig) -> dict[str, Any]:
    """Of each dataset: its size, and the rows whose prompts are too long."""
    found = await _errand(panel, "survey")
    for name, data in found.items():
        if len(data["skipped"]) == data["rows"]:
            raise RunFailed(
                f"every prompt in {getattr(run.data, name)} is over {data['limit']} tokens, the most that "
                "data.max_prompt_tokens and the model's context allow"
            )
    return found


async def evaluate(panel: Panel, run: RunConfig, data: dict[str, Any]) -> list[dict[str, Any]]:
    """The answers to the evaluation data, in order."""
    skipped = set(data["skipped"])
    rows = list(itertools.islice((row for row in range(data["rows"]) if row not in skipped), run.eval.limit))
    # Enough to fill the servers, and not so many that training's own requests queue behind a whole dataset.
    room = asyncio.Semaphore(
        max(2, run.workers["generation_server"].count * run.server.max_running // ANSWERS_PER_CALL)
    )
    size = max(1, ANSWERS_PER_CALL // run.eval.samples)

    async def ask(start: int) -> list[dict[str, Any]]:
        async with room:
            return await _errand(panel, "evaluate", rows=rows[start : start + size])

    async with asyncio.TaskGroup() as tasks:
        parts = [tasks.create_task(ask(start)) for start in range(0, len(rows), size)]
    answers = [answer for part in parts for answer in part.result()]
    if all(answer["reward"] is None for answer in answers):
        raise RunFailed(f"every episode of the evaluation failed. The last:\n{answers[-1]['error']}")
    return answers


async def _errand(panel: Panel, command: str, **args: Any) -> Any:
    while True:
        helper = await panel.arequest(MANAGER, "helper", None, None, ALWAYS)
        with contextlib.suppress(WorkerDied):
            context = {"context": helper["context"]} if command == "survey" else {}
            return await asyncio.wrap_future(Peer(*helper["peer"]).call(panel, command, **args, **context))
