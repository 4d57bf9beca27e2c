"""Running and scoring the episodes of one row."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from realsys.config import TrainerConfig
from realsys.control.errors import describe, explain
from realsys.data.dataset import Row
from realsys.errors import ConfigError
from realsys.protocol import GroupTimes, Report
from realsys.rewards.rounding import without_rounding
from realsys.rollout.episode import Episode, Sample, Workflow, WorkflowEngine
from realsys.rollout.joint_scoring import one_group
from realsys.rollout.scoring import NO_REWARD, GroupScorer


@dataclass
class Group:
    episodes: list[Episode]  # those that neither failed nor were rejected
    problems: list[str]  # an error for each failed episode
    rejected: bool = False  # a filter rejected the group
    times: GroupTimes = dataclasses.field(default_factory=GroupTimes)
    # For each engine, in order: its scored episode, why it failed, or None if the workflow rejected it.
    results: list[Episode | str | None] = dataclasses.field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.problems) and not self.episodes and not self.rejected

    def tokens(self, trainer: TrainerConfig) -> int:
        """About how many tokens the trainer will process. It may skip a group whose rewards are all equal."""
        if not trainer.needs_every_sample and len({episode.reward for episode in self.episodes}) < 2:
            return 0
        samples = [sample for episode in self.episodes for sample in episode.samples]
        return sum(map(len, {tuple(each.prompt_ids) for each in samples})) + sum(len(s.output_ids) for s in samples)

    def report(self) -> Report:
        samples = [sample for episode in self.episodes for sample in episode.samples]
        versions = (v for each in samples for v in each.versions if v >= 0)
        return {
            "outcome": "finished" if self.episodes else "failed" if self.failed else "rejected",
            "oldest": min(versions, default=None),
            "failed_episodes": len(self.problems),
            "error": self.problems[-1] if self.problems else None,
        }


async def run_group(
    workflow: Workflow,
    rewards: GroupScorer | None,
    row: Row,
    engines: Sequence[WorkflowEngine],
    on_scoring: Callable[[], None] = lambda: None,
    trainer: TrainerConfig | None = None,
) -> Group:
    """Run an episode on each engine. A failed episode is left out of the group, and is never scored 0.

    `trainer` is given for a group that is to be trained, since its algorithm may need no reward.
    """
    needs_reward, sampled = not trainer or trainer.needs_reward, not (trainer and trainer.is_supervised)

    async def run(engine: WorkflowEngine) -> Episode | None:
        try:
            episode = await workflow.arun_episode(engine, row)
        except SystemExit as error:  # model-written code may call exit(), which would end the event loop
            raise RuntimeError(f"the workflow called exit({error.code!r})") from error
        if episode is not None:
            for sample in _checked(episode, needs_reward and rewards is None, sampled).samples:
                engine._annotate(sample)
            episode.row = row
        return episode

    if rewards and await rewards.takes_environments():
        for engine in engines:
            engine._after_scoring = contextlib.AsyncExitStack()
    try:
        with one_group(len(engines)):
            ended = await asyncio.gather(*map(run, engines), return_exceptions=True)
        results = [problem_of(each) if isinstance(each, BaseException) else each for each in ended]
        unscored = {
            at: each
            for at, each in enumerate(results)
            if isinstance(each, Episode) and (each.reward is None or each.add_rewards)
        }
        if rewards and unscored:
            on_scoring()
            problems = await rewards.score(row, list(unscored.values()))
            failed = (at for at, each in unscored.items() if each.reward is None)
            for at, problem in zip(failed, problems, strict=True):
                if needs_reward or problem != NO_REWARD:
                    results[at] = problem
    finally:
        closing = (engine._after_scoring.aclose() for engine in engines if engine._after_scoring)
        errors = await asyncio.gather(*closing, return_exceptions=True)
    for at, error in enumerate(errors):
        if error:
            results[at] = problem_of(error)
    episodes = [each for each in results if isinstance(each, Episode)]
    scored = [each for each in episodes if each.reward is not None]
    for episode, reward in zip(scored, without_rounding([each.reward or 0.0 for each in scored]), strict=True):
        episode.reward = reward
    return Group(episodes, [each for each in results if isinstance(each, str)], results=results)


def problem_of(error: BaseException) -> str:
    """Format an error. The traceback starts at the user's first frame, if there is one."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").partition(".")[0] in (
        "realsys",
        "asyncio",
        "contextlib",
    ):
        trace = trace.tb_next
    return explain(*describe(error.with_traceback(trace or error.__traceback__)))


def _checked(episode: Episode, needs_reward: bool, sampled: bool) -> Episode:
    samples = episode.samples if isinstance(episode, Episode) else None
    if not isinstance(samples, list) or not samples or not all(isinstance(each, Sample) for each in samples):
        raise ConfigError(f"arun_episode should return Episode([Sample, ...], reward), or None, not {episode!r:.80}")
    for sample in samples:
        _check_sample(sample)
        if sampled and sample.versions.count(-1) > sample.loss_mask.count(0):
            raise ConfigError("a token whose loss_mask is 1 needs the version that sampled it")
    if not any(any(sample.loss_mask) for sample in samples):
        raise ConfigError(
            f"the episode has no sampled token. Do its {len(samples[0].prompt_ids)} prompt ids fill the context?"
        )
    if episode.reward is not None or needs_reward:
        if not isinstance(episode.reward, SupportsFloat) or not math.isfinite(reward := float(episode.reward)):
            raise ConfigError(f"an episode's reward should be a finite number, not {episode.reward!r:.80}")
        episode.reward = reward
    return episode


def _check_sample(sample: Sample) -> None:
    """Validate a sample, and convert numpy or torch values to Python's in place."""
    if len({len(each) for each in (sample.output_ids, sample.loss_mask, sample.logprobs, sample.versions)}) > 1:
        raise ConfigError("a sample's output_ids, loss_mask, logprobs and versions should be equally long")
    sample.prompt_ids, sample.output_ids = list(map(int, sample.prompt_ids)), list(map(int, sample.output_ids))
    sample.loss_mask = [int(bool(kept)) for kept in sample.loss_mask]
    sample.logprobs = [float(x) if kept else 0.0 for x, kept in zip(sample.logprobs, sample.loss_mask, strict=True)]
    sample.versions = [int(x) if kept else -1 for x, kept in zip(sample.versions, sample.loss_mask, strict=True)]
    if not isinstance(sample.per_token, Mapping) or not all(isinstance(name, str) for name in sample.per_token):
        raise ConfigError(f"a sample's per_token should be lists of numbers by name, not {sample.per_token!r:.80}")
    sample.per_token = {name: _per_token(name, values, sample.loss_mask) for name, values in sample.per_token.items()}


def _per_token(name: str, values: Any, loss_mask: list[int]) -> list[float]:
    """What stands at a token without a loss is never read, so it may be None or NaN."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        numbers = [float(value) if kept else 0.0 for value, kept in zip(values, loss_mask, strict=True)]
        if not isinstance(values, str | Mapping) and all(map(math.isfinite, numbers)):
            return numbers
    raise ConfigError(
        f"a sample's per_token[{name!r:.40}] should have a finite number for each of its {len(loss_mask)} output_ids, "
        f"not {values!r:.80}"
    )
