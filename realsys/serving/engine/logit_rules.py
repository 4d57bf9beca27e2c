"""The penalties and cutoffs, which the sampler and the trainer must apply alike.

A new one is a field of `Penalties` or `Cutoffs`, with a default that has no effect, and its formula in that class.
`config.Sampling` and the API's `SamplingParams` take a field of the same name, and the rest finds it by that name.
In `Sampling`, count it in `penalises` or `truncates`, and default it to None so that SGLang and vLLM are not sent it.
If they lack it, refuse it in `check_for_vllm` and `check_for_training_on_sglang`. `EvalConfig` lists what an evaluation
may override.
In a formula, a field is a number, or a column with a value for each row. It must not sync with the host.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

IN_ANSWER = 2  # what each occurrence in the answer adds to a token's history. Being in the prompt adds 1


def token_history(prompt: list[int], answer: list[int], vocabulary: int) -> np.ndarray:
    history = np.zeros(vocabulary, dtype=np.int32)
    history[prompt] = 1
    np.add.at(history, answer, IN_ANSWER)
    return history


@dataclass(eq=False, kw_only=True)
class Penalties:
    """Changes to the logits, before the temperature.

    As in vLLM, repetition counts the prompt too, and frequency and presence only the answer.
    """

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def penalise(self, logits: Tensor, history: Tensor) -> None:
        """In place. A row without penalties is left as it is, whatever its history holds."""
        repetition = self.repetition_penalty
        logits *= torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(history == 0, 1)
        counts = history // IN_ANSWER
        logits -= counts * self.frequency_penalty
        logits -= counts.clamp_(0, 1) * self.presence_penalty


@dataclass(eq=False, kw_only=True)
class Cutoffs:
    """Truncation besides top-k and top-p."""

    min_p: float = 0.0

    def lowest_kept(self, probabilities: Tensor) -> Tensor:
        """For each row, the least probability that may be sampled. It must not be over the row's highest.

        `probabilities` are those from before top-k and top-p.
        """
        return self.min_p * probabilities.amax(-1, keepdim=True)


PENALTIES, CUTOFFS = asdict(Penalties()), asdict(Cutoffs())  # each field's default, by name


def values_in(settings: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    """The values that `settings` has for these fields. None stands for the default."""
    given = {name: getattr(settings, name) for name in defaults}
    return {name: defaults[name] if value is None else value for name, value in given.items()}
