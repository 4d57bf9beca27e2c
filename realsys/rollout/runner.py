"""Runs a dataset's rows and scores the groups. Rollout workers and `realsys eval` both use it."""

import asyncio
import functools
import itertools
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

from realsys.chat.messages import for_template
from realsys.clients.generation import Router
from realsys.clients.named_models import NamedModelClients
from realsys.config import RunConfig
from realsys.data.saved_columns import saved_columns
from realsys.data.thumbnails import Thumbnails
from realsys.dispatch.failures import MAX_ATTEMPTS
from realsys.errors import ConfigError, printable
from realsys.models.named import NO_MODELS
from realsys.protocol import DataSurvey, EvalAnswer, GroupTimes, RolloutActivity, RunningGroup
from realsys.rewards.pool import queue_times
from realsys.rollout.debugging import OneAtATime, is_debugging, show_failure
from realsys.rollout.distillation import add_teacher_logprobs
from realsys.rollout.episode import Episode, Timed
from realsys.rollout.episode_engine import EpisodeEngine
from realsys.rollout.group import Group, problem_of, run_group
from realsys.rollout.outages import Attempt, OutageGuard
from realsys.rollout.scoring import NO_REWARD
from realsys.rollout.tasks import Tasks
from realsys.rollout.user_code import Caller, load_callable


class Runner:
    """Its methods take a source as `data`, which is a `DataSource.key`."""

    def __init__(
        self,
        run: RunConfig,
        model_folder: str,
        host: str = "127.0.0.1",
        scratch: str = "",
        function_rows: Mapping[str, str] | None = None,
        named: NamedModelClients | None = None,
    ) -> None:
        self._named, self._models = named, named.models if named else NO_MODELS
        self._run, self.tasks = run, Tasks(run, model_folder, host, scratch, function_rows or {}, self._models)
        self._should_accept = load_callable(run.rollout.should_accept) if run.rollout.should_accept else None
        self._phases: dict[object, dict[str, Any]] = {}
        self._guard = OutageGuard(run.rollout.outage_timeout, "rollout.outage_timeout", _warn)
        self._problems = self._ended = self._outage_polls = 0
        self._with_good_row: set[str] = set()
        self._control_numbers = itertools.count()
        self._logged: set[str] = set()

    async def start(self) -> None:
        await asyncio.gather(*(scorer.start() for scorer in self.tasks.scorers))

    async def close(self) -> None:
        self._guard.close()
        await self.tasks.close()
        if self._named:
            self._named.close()

    async def survey(self, data: str, context: int) -> DataSurvey:
        """A source's size, and its rows whose prompts are too long for a server with this context."""
        task = self.tasks[data]
        limit = task.source.run.prompt_limit(context)
        skipped = await asyncio.to_thread(task.too_long, task.dataset, limit)
        return {"rows": len(task.dataset), "skipped": skipped, "limit": limit}

    def set_good_row(self, data: str, row: int, route: Router) -> None:
        """Use a row that worked on any worker as a control, so that a new worker can tell an outage from a bad row."""
        if data not in self._with_good_row:
            self._with_good_row.add(data)
            self._guard.remember(self._kind(data, row), self._control(data, row, route))

    async def train_group(
        self,
        data: str,
        row: int,
        route: Router,
        key: str,
        lease: str,
        attempts: int = 0,
        any_server: Router | None = None,
    ) -> Group:
        """Run one training group. `key` seeds the samples, and differs for each attempt at the row. Raises Outage.

        `any_server` routes the row when it is run as a control, after its lease has ended.
        """
        attempt = functools.partial(self._group, data, row, range(self._run.rollout.group_size), route, key, lease)
        control = self._control(data, row, any_server or route)
        group = await self._guard.run(self._kind(data, row), attempt, control, attempts)
        scored = time.monotonic()
        try:
            accepted = not group.episodes or await self._accepts(group.episodes)
        except Exception as error:
            problem = f"rollout.should_accept failed: {problem_of(error)}"
            self._log_failure(self.tasks[data].dataset.where(row), problem)
            return Group([], [*group.problems, problem])
        group.times = group.times._replace(filter=time.monotonic() - scored)
        if accepted and self._run.trainer.distill:
            await self._ask_teacher(group, self._run.trainer.distill.teacher, data, row, lease)
        return group if accepted else Group([], group.problems, rejected=True, results=group.results)

    async def answers(self, data: str, row: int, route: Router) -> list[EvalAnswer]:
        """Evaluate a row, and return a result line for each of `eval.samples`. Raises Outage.

        A failed episode is retried with the same seed, so a retry is not a second chance at a better answer.
        """
        results: dict[int, Episode | str | None] = {}
        numbers, control = list(range(self._run.eval.samples)), self._control(data, row, route)
        for attempts in range(MAX_ATTEMPTS):
            attempt = functools.partial(self._group, data, row, numbers, route, "eval")
            group = await self._guard.run(self._kind(data, row), attempt, control, attempts)
            results.update(zip(numbers, group.results, strict=True))
            if not (numbers := [n for n in numbers if isinstance(results[n], str) and results[n] != NO_REWARD]):
                break
        task, thumbnails = self.tasks[data], Thumbnails()
        prompt = task.context.prompts.prompt(values := task.dataset[row])
        asked = EvalAnswer(row=row, prompt=prompt, reward=None)
        if columns := saved_columns(values, task.source.run.data):
            asked["columns"] = columns
        answers = (_eval_answer(asked.copy(), result, thumbnails) for result in results.values())
        if task.context.prompts.reader:  # making thumbnails would hold up the other episodes
            return await asyncio.to_thread(lambda: list(answers))
        return list(answers)

    def doing(self) -> RolloutActivity:
        """For the stall watchdog: a progress counter, the running groups, and the seconds of any outage."""
        now, down = (
            time.monotonic(),
            [*self._guard.down_since.values(), *(self._named.outages() if self._named else ())],
        )
        groups = [
            RunningGroup(lease=each["lease"], row=each["row"], phase=each["phase"], seconds=now - each["since"])
            for each in self._phases.values()
        ]
        if down:  # an outage has its own timeout, so waiting counts as progress for the watchdog
            self._outage_polls += 1
        progress = self._ended + sum(each.prompts.surveyed for each in self.tasks.contexts) + self._outage_polls
        return {"progress": progress, "groups": groups, "outage": now - min(down) if down else None}

    def dump_reward_stacks(self) -> None:
        for scorer in self.tasks.scorers:
            scorer.dump_stacks()

    def _kind(self, data: str, row: int) -> tuple[str, ...]:
        """Rows with the same dataset, workflow and data source are likely to call the same services."""
        columns = self.tasks[data].dataset[row]
        return data, *(str(columns.get(name))[:200] for name in (self._run.rollout.workflow_key, "data_source"))

    def _control(self, data: str, row: int, route: Router) -> Attempt:
        """Each call uses a new seed, so that one answer that breaks a reward is not mistaken for an outage."""
        return lambda: self._group(data, row, [next(self._control_numbers)], route, "control", quiet=True)

    async def _group(
        self,
        data: str,
        row: int,
        numbers: Sequence[int],
        route: Router,
        key: str,
        lease: str | None = None,
        quiet: bool = False,
    ) -> Group:
        task = self.tasks[data]
        run, place = task.source.run, f"{task.source.name}/{row}" if task.source.is_named else row
        keys = (f"{run.seed}/{key}/{place}/{number}" for number in numbers)
        sampling = run.eval_sampling if key == "eval" else run.sampling
        routed = run.replays_routing and key != "eval"
        engines = [EpisodeEngine(run, task.context, route, sampling, each, routed) for each in keys]
        phase: dict[str, Any] = {"lease": lease, "row": row, "phase": "generation", "since": time.monotonic()}
        self._phases[id(phase)] = phase
        began, started = time.time(), time.monotonic()

        def scoring() -> None:
            phase.update(phase="reward", since=time.monotonic())

        try:
            timed = Timed(task.workflows, run.rollout.timeout, "rollout.timeout")
            workflow = OneAtATime(timed) if is_debugging() else timed
            trainer = run.trainer if task.source.kind == "train" and key != "eval" else None
            with queue_times() as queued:
                group = await run_group(workflow, task.rewards, task.dataset[row], engines, scoring, trainer)
        finally:
            del self._phases[id(phase)]
        self._ended += 1
        scored = time.monotonic()
        generated = phase["since"] if phase["phase"] == "reward" else scored
        longest = max(engine.generation_seconds for engine in engines)
        generation = min(generated - started, longest)  # an agent's calls may overlap
        group.times = GroupTimes(began, generation, generated - started - generation, scored - generated, sum(queued))
        for problem in [] if quiet else group.problems:
            heading = f"{self.tasks[data].dataset.where(row)}: an episode failed"
            if is_debugging():
                await show_failure(heading, problem)
            else:
                self._log_failure(heading, problem)
        return group

    async def _ask_teacher(self, group: Group, teacher: str, data: str, row: int, lease: str) -> None:
        """The status and the timeline count this as scoring."""
        phase: dict[str, Any] = {"lease": lease, "row": row, "phase": "reward", "since": time.monotonic()}
        self._phases[id(phase)], known_problems = phase, len(group.problems)
        try:
            await add_teacher_logprobs(group, self._models[teacher])
        finally:
            del self._phases[id(phase)]
        group.times = group.times._replace(reward=group.times.reward + time.monotonic() - phase["since"])
        for problem in group.problems[known_problems:]:
            self._log_failure(self.tasks[data].dataset.where(row), problem)

    async def _accepts(self, episodes: list[Episode]) -> bool:
        if self._run.rejects_equal and len({episode.reward for episode in episodes}) < 2:
            return False
        if not self._should_accept:
            return True
        with Caller() as caller:
            verdict = await caller.within(
                self._run.rollout.reward_timeout, "rollout.reward_timeout", self._should_accept, episodes
            )
        if verdict is None:
            raise ConfigError("it should return True or False, not None")
        return bool(verdict)

    def _log_failure(self, heading: str, problem: str) -> None:
        """Log the first 10 distinct failures, then the 128th failure, the 256th and so on. Metrics count them all."""
        self._problems += 1
        new = problem not in self._logged and len(self._logged) < 10
        if new or (self._problems >= 128 and self._problems.bit_count() == 1):
            self._logged.add(problem)
            _warn(f"{heading} ({self._problems} so far): {problem}")


def _warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _eval_answer(answer: EvalAnswer, episode: Episode | str | None, thumbnails: Thumbnails) -> EvalAnswer:
    if episode == NO_REWARD:
        return answer
    if not isinstance(episode, Episode):
        return {**answer, "error": episode or "the workflow rejected it"}
    last, tokens = episode.samples[-1], sum(sum(sample.loss_mask) for sample in episode.samples)
    answer |= {"reward": episode.reward, "text": last.text, "stop_reason": last.stop_reason}
    answer |= {"metrics": episode.metrics, "tokens": tokens}
    prompt_images = episode.samples[0].images
    if episode.prompt_messages:  # an environment may have added to the row's prompt
        answer["prompt"], prompt_images = for_template(episode.prompt_messages, parts=False)
    if episode.messages:  # a reply's content is as it was written, so it has the thoughts already
        answer["messages"] = []
        for message in episode.messages:
            (plain,), images = for_template(
                [{k: v for k, v in message.items() if k != "reasoning_content"}], parts=False
            )
            answer["messages"].append(plain | {"image_digests": thumbnails.digests(images)} if images else plain)
    return cast(EvalAnswer, answer | thumbnails.fields(prompt_images))
