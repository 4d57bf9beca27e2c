"""The probe: one short sequence, which server and trainer score on every version."""

from typing import Any

import torch

from realsys.protocol import ProbeMismatch, Version

# Ordinary prose: on improbable tokens, rounding alone moves a log-probability much further.
_TEXT = "The quick answer is that two and three make five, and that the river runs down to the sea. What comes next?"
_MAX_TOKENS = 24
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}  # mean absolute difference


def probe_ids(tokenizer: Any, vocabulary: int) -> list[int]:
    ids = tokenizer.encode(_TEXT)[:_MAX_TOKENS]
    # For a tokenizer that lacks these words.
    return ids if len(set(ids)) > 4 else [(7 + 13 * i) % vocabulary for i in range(16)]


def is_uniform(logprobs: list[float]) -> bool:
    """Whether the probe's tokens are all equally likely, as they are under the weights of a start-up trial."""
    return max(logprobs) - min(logprobs) < 0.1


def check_probe(version: Version, logprobs: list[float], dtype: torch.dtype) -> float:
    """Returns the mean gap between the server's `logprobs` and the trainer's. Raises if rounding can't explain it."""
    gap = sum(abs(ours - theirs) for ours, theirs in zip(logprobs, version["probe_logprobs"], strict=True))
    gap /= len(logprobs)
    if not gap <= _TOLERANCE[dtype]:
        raise ProbeMismatch(
            f"on version {version['number']}, the server's log-probabilities differ from the trainer's by {gap:.4g} on "
            f"average, where {str(dtype).removeprefix('torch.')} explains up to {_TOLERANCE[dtype]:g}. Training would "
            "follow another model than the one that samples, so the run stops"
        )
    return gap
