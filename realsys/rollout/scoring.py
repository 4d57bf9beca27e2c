"""Scoring a group with the user's rewards, in processes that can be killed."""

import asyncio
import collections
from typing import Any

from realsys.chat.thoughts import ThoughtReader
from realsys.config import RewardConfig, RunConfig
from realsys.data.checks import Needs
from realsys.data.dataset import Row
from realsys.data.serialization import pack
from realsys.data.templates import own_prompt
from realsys.rewards.adapters import Completion
from realsys.rewards.notes import Notes
from realsys.rewards.outcome import RewardOutcome
from realsys.rewards.pool import RewardProcessPool
from realsys.rewards.process import RewardInfo, RewardSpecs, inspect_rewards
from realsys.rollout.episode import Episode

NO_REWARD = "every reward gave None"


def needed_columns(rewards: list[RewardConfig]) -> Needs:
    """Import the rewards, in a process that ends at once. Returns the columns that they require."""
    settings = _settings(rewards)
    found = zip(settings, inspect_rewards(settings) if rewards else [], strict=True)
    return [(f"the reward {reward['name']}", columns) for reward, each in found for columns in each["needs"]]


class GroupScorer:
    def __init__(self, run: RunConfig, rows: int | None = None, tokenizer: Any = None) -> None:
        """`rows` is the size of the training data, from which `trainer_state` gets its epoch and last step."""
        self._run, self._rows, self._notes = run, rows, Notes(run.run_dir)
        settings = _settings(run.reward)
        has_builtin = any(":" not in reward.path for reward in run.reward)
        self._thoughts = ThoughtReader(tokenizer) if tokenizer is not None and has_builtin else None
        self._names = [each["name"] for each in settings]
        self._means = {f"rewards/{name}/mean" for name in self._names}
        self._processes = RewardProcessPool(settings, run.rollout.reward_processes, run.rollout.reward_timeout)
        self._reward_info: RewardInfo = []
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        async with self._starting:
            self._reward_info = self._reward_info or await self._processes.start()

    def close(self) -> None:
        self._processes.close()

    def dump_stacks(self) -> None:
        self._processes.dump_stacks()

    async def score(self, row: Row, episodes: list[Episode]) -> list[str]:
        """Set each episode's reward. Returns an error for each episode whose reward stays None."""
        state, answers = self._state(episodes), [vars(_completion(episode, self._thoughts)) for episode in episodes]
        try:
            group = pack({"row": row, "prompt": own_prompt(row, self._run.data), "answers": answers, "state": state})
        except (TypeError, ValueError) as error:
            return [f"the row and its episodes can't be given to the rewards: {error}"] * len(episodes)
        results = await self._run_rewards(group)
        if isinstance(results, str):
            return [results] * len(episodes)
        problems, lines = [], []
        for episode, outcomes in zip(episodes, zip(*results, strict=True), strict=True):
            if problem := self._set_reward(episode, outcomes):
                problems.append(problem)
            if notes := {name: text for outcome in outcomes for name, text in outcome.notes.items()}:
                text = episode.samples[-1].text
                lines.append({"version": state["global_step"], "reward": episode.reward, "text": text} | notes)
        self._notes.write(lines)
        return problems

    async def _run_rewards(self, group: bytes) -> list[list[RewardOutcome]] | str:
        await self.start()
        by_method = collections.defaultdict(list)
        for index, reward in enumerate(self._reward_info):
            by_method[self._processes.score_shared if reward["async"] else self._processes.score_alone].append(index)
        results = await asyncio.gather(*(ask(indices, group) for ask, indices in by_method.items()))
        found: dict[int, list[dict[str, Any]]] = {}
        for indices, result in zip(by_method.values(), results, strict=True):
            if isinstance(result, str):
                return result
            found.update(zip(indices, result, strict=True))
        return [[RewardOutcome(**each) for each in found[index]] for index in sorted(found)]

    def _set_reward(self, episode: Episode, outcomes: tuple[RewardOutcome, ...]) -> str | None:
        if problems := [outcome.problem for outcome in outcomes if outcome.problem]:
            return problems[0]
        if all(outcome.value is None for outcome in outcomes):
            return NO_REWARD
        episode.reward = 0.0
        for metric in self._means & episode.metrics.keys():
            episode.metrics[f"workflow/{metric}"] = episode.metrics.pop(metric)
        for name, reward, outcome in zip(self._names, self._run.reward, outcomes, strict=True):
            for metric, value in outcome.metrics.items():
                taken = metric in episode.metrics or metric in self._means
                episode.metrics[f"rewards/{name}/{metric}" if taken else metric] = value
            if outcome.value is not None:
                episode.reward += reward.weight * outcome.value
                episode.metrics[f"rewards/{name}/mean"] = outcome.value
        return None

    def _state(self, episodes: list[Episode]) -> dict[str, Any]:
        """TRL's `trainer_state`. Its step is the version of the weights that sampled, not the trainer's step."""
        trainer, rows = self._run.trainer, self._rows
        step = max((version for each in episodes for sample in each.samples for version in sample.versions), default=0)
        return {
            "global_step": step,
            "max_steps": trainer.last_step(rows) if rows else trainer.steps,
            "epoch": step * trainer.batch_size / rows if rows else None,
            "num_train_epochs": trainer.epochs,
        }


def _completion(episode: Episode, thoughts: ThoughtReader | None) -> Completion:
    last = episode.samples[-1]
    tags = thoughts.read(last) if thoughts else ("", None)
    return Completion(last.text, episode.messages, last.prompt_ids, last.output_ids, last.stop_reason, *tags)


def _settings(rewards: list[RewardConfig]) -> RewardSpecs:
    seen: collections.Counter[str] = collections.Counter()
    settings = []
    for reward in rewards:
        seen[name := reward.name or reward.path.rpartition(":")[2]] += 1
        name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        settings.append({"path": reward.path, "name": name, "form": reward.form, "args": reward.args})
    return settings
