"""Groups of episodes as padded tensors."""

import torch
from torch import Tensor

from realsys.rollout.episode import Episode


def padded(groups: list[list[Episode]], pad_token_id: int) -> dict[str, Tensor]:
    """A row for each sample, padded on the right. Values are aligned with their own tokens, not shifted."""
    episodes = [(number, episode) for number, group in enumerate(groups) for episode in group]
    rows = [(group, number, each, sample) for number, (group, each) in enumerate(episodes) for sample in each.samples]
    shape = len(rows), max((len(row[3].prompt_ids) + len(row[3].output_ids) for row in rows), default=0)
    batch = {
        "input_ids": torch.full(shape, pad_token_id),
        "attention_mask": torch.zeros(shape, dtype=torch.bool),
        "loss_mask": torch.zeros(shape, dtype=torch.bool),
        "logprobs": torch.zeros(shape),
        "versions": torch.full(shape, -1),
    }
    for row, (*_, sample) in enumerate(rows):
        start, end = len(sample.prompt_ids), len(sample.prompt_ids) + len(sample.output_ids)
        batch["input_ids"][row, :end] = torch.tensor([*sample.prompt_ids, *sample.output_ids])
        batch["attention_mask"][row, :end] = True
        for name in ("loss_mask", "logprobs", "versions"):
            batch[name][row, start:end] = torch.tensor(getattr(sample, name))
    return batch | {
        "rewards": torch.tensor([row[2].reward for row in rows], dtype=torch.float32),
        "groups": torch.tensor([row[0] for row in rows], dtype=torch.long),
        "episodes": torch.tensor([row[1] for row in rows], dtype=torch.long),
    }
