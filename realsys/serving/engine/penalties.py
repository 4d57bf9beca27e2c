"""The repetition, frequency and presence penalties, which the sampler and the trainer must apply alike.

As in vLLM, repetition counts the prompt too, and frequency and presence only the answer.
"""

import numpy as np
import torch
from torch import Tensor

IN_ANSWER = 2  # what each occurrence in the answer adds to a token's history. Being in the prompt adds 1


def token_history(prompt: list[int], answer: list[int], vocabulary: int) -> np.ndarray:
    history = np.zeros(vocabulary, dtype=np.int32)
    history[prompt] = 1
    np.add.at(history, answer, IN_ANSWER)
    return history


def penalise(
    logits: Tensor, history: Tensor, repetition: Tensor | float, frequency: Tensor | float, presence: Tensor | float
) -> None:
    """In place. A row without penalties is left as it is, whatever its history holds."""
    logits *= torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(history == 0, 1)
    counts = history // IN_ANSWER
    logits -= counts * frequency
    logits -= counts.clamp_(0, 1) * presence
