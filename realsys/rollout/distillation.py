"""A teacher's log-probabilities of the tokens that the policy sampled."""

import asyncio

from realsys.models.named import ModelCallFailed, ModelUnavailable, NamedModel
from realsys.rollout.episode import Episode, Sample
from realsys.rollout.group import Group
from realsys.rollout.outages import Outage

_Sequence = tuple[tuple[int, ...], int, tuple[str, ...]]  # its ids, where the output begins, and its images


async def add_teacher_logprobs(group: Group, teacher: NamedModel) -> None:
    """Fill in each sample's `teacher_logprobs`. An episode that the teacher can't score fails. Raises Outage."""
    distinct = list(dict.fromkeys(_sequence(sample) for episode in group.episodes for sample in episode.samples))
    asked = (teacher.alogprobs(list(ids), start, images) for ids, start, images in distinct)
    results = dict(zip(distinct, await asyncio.gather(*asked, return_exceptions=True), strict=True))
    for result in results.values():
        if isinstance(result, ModelUnavailable):
            raise Outage(f"{result}. No row is given up for it")
        if isinstance(result, BaseException) and not isinstance(result, ModelCallFailed):
            raise result
    scored: list[Episode] = []
    for episode in group.episodes:
        for sample in episode.samples:
            if isinstance(logprobs := results[_sequence(sample)], BaseException):
                group.problems.append(f"the teacher can't score an episode: {logprobs}")
                break
            pairs = zip(logprobs, sample.loss_mask, strict=True)
            sample.per_token["teacher_logprobs"] = [logprob if kept else 0.0 for logprob, kept in pairs]
        else:
            scored.append(episode)
    group.episodes = scored


def _sequence(sample: Sample) -> _Sequence:
    return (*sample.prompt_ids, *sample.output_ids), len(sample.prompt_ids), tuple(sample.images)
