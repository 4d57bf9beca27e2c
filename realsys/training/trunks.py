"""What a trunk's forward pass keeps for the passes that continue it, and the gradients that those hand back.

A trunk is a beginning that several micro-batches share. Each of them reads its keys, values and hidden states as
constants, and adds to their gradients. By the chain rule, one backward pass through the trunk then completes them all.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention_options import AttentionOptions
from realsys.models.recurrent import Recurrence
from realsys.training.tree_attention import TreeLayout


class TrunkOutputs:
    """Tensors by name, each with a row for each of the trunk's own tokens, and with its autograd graph."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, Tensor] = {}
        self._gradients: dict[Hashable, Tensor] = {}

    def add_gradient(self, name: Hashable, grad: Tensor) -> None:
        """The sum is in float32, since 16 bits would round it after each micro-batch."""
        if name in self._gradients:
            self._gradients[name].add_(grad)
        else:
            self._gradients[name] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)

    def backward(self) -> None:
        names = list(self._gradients)
        grads = [self._gradients.pop(name).to(self.tensors[name].dtype) for name in names]
        torch.autograd.backward([self.tensors[name] for name in names], grads)

    def clear(self) -> None:
        self.tensors.clear()
        self._gradients.clear()


class TrunkLayout:
    """A tree whose first rows are those of the `earlier` trunks. A pass that is itself a trunk fills `own`."""

    def __init__(self, tree: TreeLayout, earlier: Sequence[TrunkOutputs], own: TrunkOutputs | None) -> None:
        self._tree, self._earlier, self._own = tree, earlier, own

    @property
    def recurrence(self) -> Recurrence:
        raise NotImplementedError("a trunk keeps no recurrent states")

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return self._tree.attend(layer, q, self.joined((layer, "k"), k), self.joined((layer, "v"), v), options)

    def joined(self, name: Hashable, rows: Tensor) -> Tensor:
        """The earlier trunks' rows of the tensor `name`, and then this pass's `rows`."""
        if self._own:
            rows = rows.contiguous()  # a view would keep all of a fused projection alive
            self._own.tensors.setdefault(name, rows)  # activation checkpointing runs a layer again
        return _Joined.apply(rows, name, self._earlier) if self._earlier else rows


class _Joined(torch.autograd.Function):
    """Autograd sees no edge to a trunk's graph, so a micro-batch's backward pass stops here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, name: Hashable, trunks: Sequence[TrunkOutputs]) -> Tensor:
        ctx.label, ctx.trunks = name, trunks
        return torch.cat([*(trunk.tensors[name] for trunk in trunks), rows])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        for trunk in ctx.trunks:
            length = len(trunk.tensors[ctx.label])
            trunk.add_gradient(ctx.label, grad[:length])
            grad = grad[length:]
        return grad, None, None
