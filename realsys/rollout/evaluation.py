"""The master's requests to rollout workers that bypass the gate: surveying the data, and evaluation."""

import asyncio
import contextlib

from realsys.config import RunConfig
from realsys.control.errors import WorkerDied
from realsys.control.panel import Panel
from realsys.protocol import ALWAYS, MANAGER, DataSurvey, EvalAnswer, Peer, RunFailed, SurveyTarget
from realsys.rollout.eval_metrics import eval_rows, nothing_scored


async def survey(panel: Panel, run: RunConfig) -> dict[str, DataSurvey]:
    """Each dataset's size, and its rows whose prompts are too long."""
    found = await _ask_a_rollout_worker(panel)
    for name, data in found.items():
        if len(data["skipped"]) == data["rows"]:
            raise RunFailed(
                f"every prompt in {getattr(run.data, name)} is over {data['limit']} tokens, the most that "
                "data.max_prompt_tokens and the model's context allow"
            )
    return found


async def evaluate(panel: Panel, run: RunConfig, data: DataSurvey) -> list[EvalAnswer]:
    """The answers to the evaluation data, in order."""
    rows, answers = eval_rows(run.eval, **data)
    waiting = iter(rows)

    async def ask() -> None:
        for row in waiting:
            answers.extend(await panel.arequest(MANAGER, "evaluate", {"row": row}, timeout=None))

    # Enough rows at a time to fill the servers, but so few that training's requests don't queue behind a dataset.
    concurrency = max(2, run.workers["generation_server"].count * run.server.max_running // run.eval.samples)
    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(concurrency, len(rows))):
            tasks.create_task(ask())
    answers.sort(key=lambda answer: answer["row"])
    if reason := nothing_scored(answers):
        raise RunFailed(reason)
    return answers


async def _ask_a_rollout_worker(panel: Panel) -> dict[str, DataSurvey]:
    """If a rollout worker dies during the survey, the next one is asked."""
    while True:
        target: SurveyTarget = await panel.arequest(MANAGER, "survey_target", None, None, ALWAYS)
        with contextlib.suppress(WorkerDied):
            return await asyncio.wrap_future(Peer(*target["peer"]).call(panel, "survey", context=target["context"]))
