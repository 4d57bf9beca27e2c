"""The master's requests to rollout workers that bypass the gate: surveying the data, and evaluation."""

import asyncio
import contextlib

from realsys.config import RunConfig
from realsys.control.errors import WorkerDied
from realsys.control.panel import Panel
from realsys.peer_calls import Peer
from realsys.protocol import ALWAYS, MANAGER, DataSurvey, EvalAnswer, RunFailed, SurveyTarget
from realsys.rollout.eval_metrics import EvalPlan, nothing_scored


async def survey(panel: Panel, run: RunConfig) -> dict[str, DataSurvey]:
    """Each source's size, and its rows whose prompts are too long."""
    found = await _ask_a_rollout_worker(panel)
    for source in run.sources:
        if len((data := found[source.key])["skipped"]) == data["rows"]:
            raise RunFailed(
                f"every prompt in {source.path} is over {data['limit']} tokens, the most that "
                "data.max_prompt_tokens and the model's context allow"
            )
    return found


async def evaluate(panel: Panel, run: RunConfig, data: dict[str, DataSurvey]) -> list[EvalAnswer]:
    """The answers to all evaluation sets, in order."""
    plan = EvalPlan(run.eval, list(run.eval_sources.values()), data)
    waiting = iter(plan.rows)

    async def ask() -> None:
        for source, row in waiting:
            plan.add(source, await panel.arequest(MANAGER, "evaluate", {"source": source, "row": row}, timeout=None))

    # Enough rows at a time to fill the servers, but so few that training's requests don't queue behind a dataset.
    concurrency = max(2, run.workers["generation_server"].count * run.server.max_running // run.eval.samples)
    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(concurrency, len(plan.rows))):
            tasks.create_task(ask())
    if reason := nothing_scored(answers := plan.answers()):
        raise RunFailed(reason)
    return answers


async def _ask_a_rollout_worker(panel: Panel) -> dict[str, DataSurvey]:
    """If a rollout worker dies during the survey, the next one is asked."""
    while True:
        target: SurveyTarget = await panel.arequest(MANAGER, "survey_target", None, None, ALWAYS)
        with contextlib.suppress(WorkerDied):
            return await asyncio.wrap_future(Peer(*target["peer"]).call(panel, "survey", context=target["context"]))
