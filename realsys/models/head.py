"""The output head, whose logits are float32 in the server and in the trainer."""

from torch import Tensor


def float32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden @ weight.T` in float32, for `hidden` of [tokens, hidden size]."""
    return (hidden @ weight.T).float()
