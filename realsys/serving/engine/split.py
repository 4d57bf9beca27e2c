"""Shards a model's layers across ranks, following the tensor-parallel plan in its transformers config.

The shards are plain tensors: DTensor's dispatch would cost more than a decode step's arithmetic.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.errors import ConfigError
from realsys.models.attention import KVShape
from realsys.models.decoder import text_stack
from realsys.models.experts import is_experts

_SHARDED_STYLES = ("colwise", "rowwise")
_WHOLE_STYLES = ("replicated", "mla_kv_a_proj")  # how the names of the styles of undivided layers begin


class _Cut(NamedTuple):
    axis: int
    fused: int  # how many projections lie one after the other along `axis`; each is sharded by itself


class Split:
    """A block is sharded if the plan has it begin with `colwise` layers and end with a `rowwise` one.

    Experts are sharded likewise, each along its inner width. Any other block is replicated on every rank.
    """

    def __init__(self, model: Any, size: int) -> None:
        self.size, stack = size, text_stack(model)
        prefix = next(name for name, module in model.named_modules() if module is stack)
        plan, blocks = stack.config.base_model_tp_plan or {}, dict[str, dict[str, str]]()
        for name, _ in stack.named_modules(prefix=prefix):
            if style := plan.get(re.sub(r"\.\d+\.", ".*.", name.removeprefix(f"{prefix}."))):
                blocks.setdefault(name.rpartition(".")[0], {})[name] = style
        self._styles: dict[str, str] = {}
        for styles in blocks.values():
            if {style for style in styles.values() if not style.startswith(_WHOLE_STYLES)} == set(_SHARDED_STYLES):
                self._styles |= {name: style for name, style in styles.items() if style in _SHARDED_STYLES}
        sharded = [model.get_submodule(name.rpartition(".")[0]) for name in self._styles]
        attention = [block for block in sharded if hasattr(block, "head_dim") or hasattr(block, "qk_head_dim")]
        if len({block.layer_idx for block in attention}) < stack.config.num_hidden_layers:
            raise ConfigError(
                f"tensor_parallel: transformers has no plan that divides the attention heads of {type(model).__name__}"
            )
        self._experts = _shardable_experts(stack, prefix, size)
        self._cuts = {name: cut for cuts in self._experts.values() for name, cut in cuts.items()}
        # Followers compute only hidden states, so they need no head or vision tower.
        self._shared = {name for name, _ in stack.named_parameters(prefix=prefix)}
        self.whole = {  # the parameters' shapes and dtypes
            name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in model.named_parameters()
        }
        for name, parameter in self.whole.items():
            if (axis := self._axis(name)) is not None:
                if parameter.shape[axis] % size:
                    raise ConfigError(f"tensor_parallel: {size} does not divide the {parameter.shape[axis]} of {name}")
                self._cuts.setdefault(name, _Cut(axis, 1))

    def kv_shape(self, whole: KVShape) -> KVShape:
        """The heads of one rank. All of a layer's heads read its latent, so each rank holds that whole."""
        layers = {}
        for index, layer in whole.layers.items():
            heads, kind = (layer.query_heads, "heads") if layer.latent else (layer.kv_heads, "key heads")
            if heads % self.size:
                raise ConfigError(f"tensor_parallel: {self.size} does not divide the model's {heads} {kind}")
            kv_heads = 1 if layer.latent else heads // self.size
            layers[index] = layer._replace(query_heads=layer.query_heads // self.size, kv_heads=kv_heads)
        return whole._replace(layers=layers)

    def is_sharded(self, name: str) -> bool:
        return name in self._cuts

    def holds(self, name: str, rank: int) -> bool:
        """Whether the rank has the parameter's values. Outputs are all-reduced, so only rank 0 adds their bias."""
        is_output_bias = self._style(name) == "rowwise" and self.whole[name].ndim == 1
        return not rank or (name in self._shared and not is_output_bias)

    def shard_shape(self, name: str, rank: int) -> list[int]:
        shape = list(self.whole[name].shape)
        if cut := self._cuts.get(name):
            shape[cut.axis] //= self.size
        return shape if not rank or name in self._shared else [0]

    def overlaps(
        self, name: str, rank: int, part: Tensor, start: int, shard: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same elements in `part` and in the rank's `shard`.

        `part` has the flattened parameter's elements from `start` on. Those fall into periods, in each of which every
        rank has one run of elements.
        """
        shard, stop = shard.view(-1), start + len(part)
        if not (cut := self._cuts.get(name)):
            yield part, shard[start:stop]
            return
        period = math.prod(self.whole[name].shape[cut.axis :]) // cut.fused
        run, position = period // self.size, start
        while position < stop:
            index, within = divmod(position, period)
            if not within and (count := (stop - position) // period):
                periods = part[position - start :][: count * period].view(count, self.size, run)
                yield periods[:, rank], shard[index * run :][: count * run].view(count, run)
                position += count * period
                continue
            own = index * period + rank * run
            first, last = max(position, own), min(stop, own + run)
            if first < last:
                yield part[first - start : last - start], shard[index * run + first - own :][: last - first]
            position = (index + 1) * period

    def add_all_reduce_hooks(self, model: Any) -> None:
        for name in (*(name for name, style in self._styles.items() if style == "rowwise"), *self._experts):
            model.get_submodule(name).register_forward_hook(_all_reduce)

    def _style(self, name: str) -> str | None:
        return self._styles.get(re.sub(r"(\.base_layer|\.lora_[AB]\.default)?\.(weight|bias)$", "", name))

    def _axis(self, name: str) -> int | None:
        """The axis along which a parameter is sharded, or None.

        Of a LoRA adapter, only the matrix on the layer's sharded side is sharded.
        """
        block, _, own_name = name.rpartition(".")
        if own_name == "sinks" and f"{block}.q_proj" in self._styles:  # one for each query head
            return 0
        if (style := self._style(name)) == "colwise" and ".lora_A." not in name:
            return 0
        return 1 if style == "rowwise" and ".lora_B." not in name and name.endswith("weight") else None


def _shardable_experts(stack: Any, prefix: str, size: int) -> dict[str, dict[str, _Cut]]:
    """For each layer of experts, how its parameters are cut. Only plain MLPs, whose inner units don't interact."""
    found: dict[str, dict[str, _Cut]] = {}
    for path, outer in stack.named_modules(prefix=prefix):
        experts = outer.get_base_layer() if hasattr(outer, "get_base_layer") else outer
        if not is_experts(experts) or path.endswith(".base_layer"):
            continue
        special = experts.has_bias or experts.is_transposed or getattr(experts, "has_post_expert_norm", False)
        if special or experts._apply_gate.__name__ != "_default_apply_gate" or experts.down_proj.shape[2] % size:
            continue
        cuts = found[path] = {}
        for name, module in outer.named_modules(prefix=path):
            if module is experts:
                first = "gate_up_proj" if experts.has_gate else "up_proj"
                cuts |= {f"{name}.{first}": _Cut(1, 1 + experts.has_gate), f"{name}.down_proj": _Cut(2, 1)}
            elif getattr(module, "parameter_name", None) == "down_proj":
                cuts[f"{name}.lora_A.default.weight"] = _Cut(1, 1)
            elif hasattr(module, "parameter_name"):
                cuts[f"{name}.lora_B.default.weight"] = _Cut(0, 1 + experts.has_gate)
    return found


def _all_reduce(module: Any, args: Any, result: Tensor) -> None:
    dist.all_reduce(result)
