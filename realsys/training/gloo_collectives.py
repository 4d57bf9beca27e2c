"""FSDP's collectives for ranks on CPUs, in place. gloo's own all-gather and reduce-scatter copy the whole buffer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def save_memory_over_gloo(layers: Sequence[Any], model: Any) -> None:
    """`model` and its `layers` have been sharded. gloo's calls block, so a prefetch would only hold one more layer."""
    for module in (*layers, model):
        module.set_custom_all_gather(_AllGather())
        module.set_custom_reduce_scatter(_ReduceScatter())
        module.set_modules_to_backward_prefetch([module])  # an empty list would mean the default


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.view(group.size(), -1).unbind()
        parts[group.rank()].copy_(input_tensor)
        works: list[Any] = [dist.broadcast(x, group=group, async_op=True, group_src=n) for n, x in enumerate(parts)]
        for work in works:
            work.wait()


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        is_mean = op == dist.ReduceOp.AVG
        dist.all_reduce(input_tensor, dist.ReduceOp.SUM if is_mean else op, group)
        own = input_tensor.view(group.size(), -1)[group.rank()]
        torch.div(own, group.size() if is_mean else 1, out=output_tensor)
        input_tensor.untyped_storage().resize_(0)  # FSDP keeps it through the next layer, for a GPU's stream
