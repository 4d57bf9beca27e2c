"""An advantage and a loss of one's own. Each names the arguments that it wants; docs/algorithms.md lists them."""

import torch


def by_rank(rewards):
    """Called once a group: the share of the group that an episode beats, less the share that beats it."""
    return [sum((reward > other) - (reward < other) for other in rewards) / len(rewards) for reward in rewards]


def capped_reinforce(logprobs, sampler_logprobs, advantages):
    """Called once a sample, with a value for each sampled token. Returns a loss for each.

    A token that has grown much likelier since it was sampled is not clipped away: its weight only stops growing.
    """
    weight = torch.exp(logprobs.detach() - sampler_logprobs).clamp(max=2.0)
    return -weight * advantages * logprobs
