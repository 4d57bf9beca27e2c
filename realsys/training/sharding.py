"""How a network's tensors are stored: in full on one rank, or sharded along dimension 0 by FSDP2."""

import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from realsys.distributed import ProcessGroup
from realsys.models.decoder import text_stack
from realsys.models.dither import round_into
from realsys.training.gloo_collectives import save_memory_over_gloo

T = TypeVar("T")


class Unsharded:
    def run(self, function: Callable[[], T]) -> T:
        """Run a forward pass. All ranks must run the same forward and backward passes, in the same order."""
        return function()

    @contextmanager
    def outer_weights(self) -> Iterator[None]:
        """All-gather the weights outside the decoder layers, so that each rank can run them alone under no_grad."""
        yield

    def reduce_gradients(self, trained: Mapping[str, Tensor]) -> Tensor:
        """Sum the gradients over all ranks, and return their norm."""
        return _total_norm([each.grad for each in trained.values() if each.grad is not None])

    def first_row(self, name: str) -> int:
        return 0

    def all_rows(self, name: str) -> int | None:
        """The rows that the parameter `name` has on all ranks together, or None if it is not sharded."""
        return None

    def rows_per_rank(self) -> dict[str, int]:
        """For each sharded parameter. The last ranks may have fewer, or none."""
        return {}


class Sharded(Unsharded):
    """Shards `model` onto `device`, to compute in `dtype`. The `replicated` parameters are not sharded or cast."""

    def __init__(
        self,
        model: Any,
        process_group: ProcessGroup,
        dtype: torch.dtype,
        device: torch.device,
        replicated: Collection[Tensor],
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        self._model, self._process_group, self._dtype = model, process_group, dtype
        for parameter in replicated:
            parameter.data = parameter.data.to(device, copy=True)  # until now it may be a stand-in that others share
        options: dict[str, Any] = {"ignored_params": set(replicated)} if replicated else {}
        options["mesh"] = init_device_mesh(device.type, (process_group.size,))
        options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        layers = [each for each in text_stack(model).modules() if isinstance(each, GradientCheckpointingLayer)]
        for layer in layers:
            fully_shard(layer, **options)
        fully_shard(model, **options, reshard_after_forward=True)
        self._over_gloo = device.type == "cpu" and dist.get_backend() == "gloo"
        if self._over_gloo:
            save_memory_over_gloo(layers, model)
        # The fast path calls the model's submodules and not its `forward`, so FSDP needs another method to hook.
        model.realsys_pass = types.MethodType(lambda _, function: function(), model)
        register_fsdp_forward_method(model, "realsys_pass")
        sharded = {name: each for name, each in model.named_parameters() if hasattr(each, "to_local")}
        self._shapes: dict[str, torch.Size] = {name: each.shape for name, each in sharded.items()}
        self.rounded = {name for name, each in sharded.items() if each.dtype is not dtype}
        with torch.no_grad():
            for name in self.rounded:  # FSDP looks for the extension on this very object, and `to_local` makes another
                _round_for_all_gather(sharded[name]._local_tensor, dtype, self.first_row(name), self._shard_rows(name))
            model.realsys_pass(lambda: None)  # FSDP fixes its shards' storage in the first forward pass
        self.local: dict[str, Tensor] = {}  # plain views, so that the optimiser needs to know nothing of sharding
        for name, parameter in model.named_parameters():
            self.local[name] = parameter
            if is_sharded := name in sharded:
                self.local[name] = parameter.detach().to_local()
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
                self.local[name].grad = parameter.grad.to_local() if is_sharded else parameter.grad
        inner = {*text_stack(model).parameters(), *model.get_output_embeddings().parameters()}
        outer = (name for name, each in model.named_parameters() if each.requires_grad and each not in inner)
        self._optional = [name for name in outer if name in self._shapes]

    def run(self, function: Callable[[], T]) -> T:
        def with_all_parameters() -> Any:
            """Ranks must have gradients for the same parameters, and only some batches reach a vision tower."""
            found: Any = function()
            if not self._optional or not torch.is_grad_enabled():
                return found
            zero = sum(self._model.get_parameter(name).flatten()[0] * 0 for name in self._optional)
            return (found[0] + zero, *found[1:]) if isinstance(found, tuple) else found + zero

        if self._over_gloo:  # within the pass, FSDP would keep the all-gather's buffer through the first layer's
            self._model.unshard()
        return self._model.realsys_pass(with_all_parameters)

    @contextmanager
    def outer_weights(self) -> Iterator[None]:
        self._model.unshard()
        yield
        self._model.reshard()

    def reduce_gradients(self, trained: Mapping[str, Tensor]) -> Tensor:
        squares = []
        for name, grad in ((name, each.grad) for name, each in trained.items() if each.grad is not None):
            if name in self._shapes:
                squares.append(_total_norm([grad.mul_(self._process_group.size)]).square())  # FSDP has taken the mean
            else:
                dist.all_reduce(grad)
                squares.append(_total_norm([grad]).square() / self._process_group.size)
        dist.all_reduce(total := torch.stack(squares).sum())
        return total.sqrt()

    def first_row(self, name: str) -> int:
        """Where this rank's shard of the parameter `name` begins."""
        return self._process_group.rank * self._shard_rows(name) if name in self._shapes else 0

    def computed_like(self) -> dict[str, Tensor]:
        """Tensors with each parameter's whole shape, and the dtype in which it is computed with."""
        whole = {name: torch.empty(shape, dtype=self._dtype, device="meta") for name, shape in self._shapes.items()}
        return self.local | whole

    def all_rows(self, name: str) -> int | None:
        return self._shapes[name][0] if name in self._shapes else None

    def rows_per_rank(self) -> dict[str, int]:
        return {name: self._shard_rows(name) for name in self._shapes}

    def _shard_rows(self, name: str) -> int:
        return -(-self._shapes[name][0] // self._process_group.size)


def _total_norm(grads: list[Tensor]) -> Tensor:
    """On a CPU, torch's norm of a large tensor is off by 1e-4, as it adds in one long run. So rows go first."""
    return torch.nn.utils.get_total_norm([each.norm(dim=-1) if each.is_cpu else each for each in grads])


def _round_for_all_gather(shard: Tensor, dtype: torch.dtype, first_row: int, padded_rows: int) -> None:
    """Have FSDP round this shard as a single rank and the published versions do, through its all-gather extension."""

    def before(
        mesh: Any, outer_size: Any, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], None]:
        padded = shard.new_empty(padded_rows, *shard.shape[1:], dtype=dtype)
        round_into(padded[: len(shard)], shard, first_row * shard.shape[1:].numel())
        return (padded,), None

    def after(gathered: tuple[Tensor], metadata: None, param_dtype: torch.dtype, *, out: Tensor | None = None) -> Any:
        return (gathered[0], gathered) if out is None else None  # `out` is a view of the same storage

    vars(shard).update(fsdp_pre_all_gather=before, fsdp_post_all_gather=after)
