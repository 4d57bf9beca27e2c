"""Shards a model's layers across ranks, following the tensor-parallel plan in its transformers config.

The shards are plain tensors: DTensor's dispatch would cost more than a decode step's arithmetic.
"""

import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from realsys.errors import ConfigError
from realsys.models.attention import KVShape
from realsys.models.decoder import text_stack

_SHARDED_STYLES = ("colwise", "rowwise")
_WHOLE_STYLES = ("replicated", "mla_kv_a_proj")  # how the names of the styles of undivided layers begin


class Split:
    """A block is sharded if the plan has it begin with `colwise` layers and end with a `rowwise` one.

    Any other block, such as a mixture of experts, is replicated on every rank.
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
        # The parameters that followers receive. They compute only hidden states, so they need no head or vision tower.
        self.shared = [name for name, _ in stack.named_parameters(prefix=prefix)]
        for name, parameter in model.named_parameters():
            if (axis := self._axis(name)) is not None and parameter.shape[axis] % size:
                raise ConfigError(f"tensor_parallel: {size} does not divide the {parameter.shape[axis]} of {name}")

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

    def shard(self, name: str, full: Tensor, rank: int) -> Tensor:
        if (axis := self._axis(name)) is not None:
            return full.chunk(self.size, axis)[rank].contiguous()
        # The ranks' outputs are all-reduced, so only rank 0 adds the bias.
        return torch.zeros_like(full) if rank and self._style(name) == "rowwise" and full.ndim == 1 else full

    def add_all_reduce_hooks(self, skeleton: Any) -> None:
        for name, style in self._styles.items():
            if style == "rowwise":
                skeleton.get_submodule(name).register_forward_hook(_all_reduce)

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


def _all_reduce(module: Any, args: Any, result: Tensor) -> None:
    dist.all_reduce(result)
