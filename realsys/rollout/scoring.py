"""Scoring a group with the user's rewards, in processes that can be killed."""

import asyncio
import collections
import functools
from typing import Any

from realsys.chat.template import ChatTemplate
from realsys.chat.thoughts import after_thoughts, tag_ids
from realsys.config import RunConfig
from realsys.data.dataset import Row
from realsys.data.serialization import pack
from realsys.data.templates import own_prompt
from realsys.models.named import NO_MODELS, NamedModels
from realsys.rewards.adapters import Completion, last_reply
from realsys.rewards.inspection import reward_specs
from realsys.rewards.notes import Notes
from realsys.rewards.outcome import RewardOutcome
from realsys.rewards.pool import RewardProcessPool
from realsys.rewards.process import RewardInfo
from realsys.rollout.debugging import RewardsInProcess, is_debugging
from realsys.rollout.environment_rewards import EnvironmentRewards
from realsys.rollout.episode import Episode
from realsys.rollout.replies import last_turn, opening_of

NO_REWARD = "every reward gave None"


class GroupScorer:
    def __init__(
        self,
        run: RunConfig,
        rows: int | None = None,
        template: ChatTemplate | None = None,
        models: NamedModels = NO_MODELS,
    ) -> None:
        """`rows` is the size of the training data, from which `trainer_state` gets its epoch and last step."""
        self._run, self._rows, self._notes = run, rows, Notes(run.run_dir)
        settings = reward_specs(run.reward)
        self._template, self._has_builtin = template, any(":" not in reward.path for reward in run.reward)
        self._names = [each["name"] for each in settings]
        self._means = {f"rewards/{name}/mean" for name in self._names}
        self._processes = (
            RewardsInProcess(settings, models)
            if is_debugging()
            else RewardProcessPool(settings, run.rollout.reward_processes, run.rollout.reward_timeout, models)
        )
        self._in_worker = EnvironmentRewards(settings, run.rollout.reward_timeout, models)
        self._reward_info: RewardInfo = []
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        async with self._starting:
            self._reward_info = self._reward_info or await self._processes.start()

    async def takes_environments(self) -> bool:
        await self.start()
        return any(reward["environments"] for reward in self._reward_info)

    def close(self) -> None:
        self._processes.close()

    def dump_stacks(self) -> None:
        self._processes.dump_stacks()

    async def score(self, row: Row, episodes: list[Episode]) -> list[str]:
        """Set each episode's reward. Returns an error for each episode that is left with None."""
        own = [episode.reward for episode in episodes]
        for episode in episodes:
            episode.reward = None  # an environment's share alone is no score
        state = self._state(episodes)
        try:
            answers = [vars(self._completion(episode)) for episode in episodes]
            group = pack({"row": row, "prompt": own_prompt(row, self._run.data), "answers": answers, "state": state})
        except (TypeError, ValueError) as error:
            return [f"the row and its episodes can't be given to the rewards: {error}"] * len(episodes)
        results = await self._run_rewards(group, [episode.environment for episode in episodes])
        if isinstance(results, str):
            return [results] * len(episodes)
        problems, lines = [], []
        for episode, share, outcomes in zip(episodes, own, zip(*results, strict=True), strict=True):
            if problem := self._set_reward(episode, share, outcomes):
                problems.append(problem)
            if notes := {name: text for outcome in outcomes for name, text in outcome.notes.items()}:
                text = episode.samples[-1].text
                lines.append({"version": state["global_step"], "reward": episode.reward, "text": text} | notes)
        self._notes.write(lines)
        return problems

    async def _run_rewards(self, group: bytes, environments: list[Any]) -> list[list[RewardOutcome]] | str:
        await self.start()
        in_worker = functools.partial(self._in_worker.score, environments)
        by_method: dict[Any, list[int]] = collections.defaultdict(list)
        for index, reward in enumerate(self._reward_info):
            if reward["environments"] and any(each is not None for each in environments):
                by_method[in_worker].append(index)
            else:
                pool = self._processes
                by_method[pool.score_shared if reward["async"] else pool.score_alone].append(index)
        results = await asyncio.gather(*(ask(indices, group) for ask, indices in by_method.items()))
        found: dict[int, list[dict[str, Any]]] = {}
        for indices, result in zip(by_method.values(), results, strict=True):
            if isinstance(result, str):
                return result
            found.update(zip(indices, result, strict=True))
        return [[RewardOutcome(**each) for each in found[index]] for index in sorted(found)]

    def _set_reward(self, episode: Episode, own: float | None, outcomes: tuple[RewardOutcome, ...]) -> str | None:
        if problems := [outcome.problem for outcome in outcomes if outcome.problem]:
            return problems[0]
        if own is None and all(outcome.value is None for outcome in outcomes):
            return NO_REWARD
        episode.reward = own or 0.0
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

    def _completion(self, episode: Episode) -> Completion:
        last = episode.samples[-1]
        completion = Completion(last.text, episode.messages, last.prompt_ids, last.output_ids, last.stop_reason)
        completion.turns = max(1, sum(message.get("role") == "assistant" for message in episode.messages or ()))
        completion.has_environment = episode.environment is not None
        if self._has_builtin:
            completion.last_turn, completion.answer, completion.own_tags = _last_turn(episode, self._template)
        return completion


def _last_turn(episode: Episode, template: ChatTemplate | None) -> tuple[str, str | None, list[str]]:
    """The last turn as written, what follows its thoughts, and the tags of the model's format."""
    sample = episode.samples[-1]
    text = sample.text if episode.messages is None else last_reply(episode.messages)
    if template is None:
        return text, after_thoughts(text), []
    before, turn = last_turn(sample)
    special = template.special_ids.intersection(turn) - template.silent_ids
    tags = [template.written([token]) for token in special]
    if any(tag not in sample.text for tag in tags) and (tag_ids(template.tokenizer, special) or template.own_tags):
        text = template.written(turn)  # a user's workflow has decoded the turn without its tags
    opening = opening_of(template, before)
    answer = template.parse(text, opening=opening).answer
    # A model with a format of its own may still be taught to think between common tags.
    return opening + text, answer and after_thoughts(answer), template.own_tags
