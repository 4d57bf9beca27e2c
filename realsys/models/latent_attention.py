"""Decoding with multi-head latent attention (DeepSeek-V3), from the latent alone.

The model's `kv_b_proj` expands a token's latent into a key and a value for each head, which at DeepSeek-V3's sizes are
71 times as many numbers. The expansion is linear, so its key half can be applied to the queries, and its value half
to the result. Attention then has one KV head, and the cache holds only the latent and the rotary part of the key.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def latent_layers(stack: Any) -> list[Any]:
    """The attention modules whose expansion is a linear layer without a bias, with or without LoRA."""
    return [
        module
        for module in stack.modules()
        if all(hasattr(module, name) for name in ("expand_kv", "kv_b_proj", "qk_nope_head_dim"))
        and type(base := getattr(module.kv_b_proj, "base_layer", module.kv_b_proj)) is torch.nn.Linear
        and base.bias is None
    ]


def keep_latent(module: Any) -> None:
    """Make the module pass its latent to the attention function. Its weights stay as they are."""
    module.expand_kv = _unexpanded


def expand_latent(module: Any) -> None:
    """Undo `keep_latent`."""
    vars(module).pop("expand_kv", None)


def keeps_latent(module: Any) -> bool:
    return vars(module).get("expand_kv") is _unexpanded


def latent_queries(module: Any, q: Tensor) -> Tensor:
    """Queries whose products with the latent keys equal those of `q` with the expanded keys."""
    heads, size = q.shape[1], module.qk_nope_head_dim
    terms = []
    for up, down in _factors(module.kv_b_proj):
        term = torch.einsum("thd,hdr->thr", q[..., :size].to(up.dtype), up.unflatten(0, (heads, -1))[:, :size])
        terms.append(term if down is None else term @ down)
    return torch.cat([functools.reduce(torch.add, terms).to(q.dtype), q[..., size:]], -1)


def expanded_values(module: Any, out: Tensor) -> Tensor:
    """Each head's result, from its weighted sum of latents."""
    heads, size = out.shape[1], module.qk_nope_head_dim
    terms = []
    for up, down in _factors(module.kv_b_proj):
        inner = out if down is None else out.to(down.dtype) @ down.T
        terms.append(torch.einsum("thr,hdr->thd", inner, up.unflatten(0, (heads, -1))[:, size:]))
    return functools.reduce(torch.add, terms).to(out.dtype)


def _unexpanded(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    keys = torch.cat([latent, rotary_key], -1)
    return keys, keys[..., : latent.shape[-1]]


def _factors(layer: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The layer's matrix as a sum of `up @ down`. Merging an adapter into bfloat16 weights would round it away."""
    yield layer.weight, None
    if hasattr(layer, "lora_A") and not layer.disable_adapters and not layer.merged:
        for name in layer.active_adapters:
            yield layer.lora_B[name].weight, layer.lora_A[name].weight * layer.scaling[name]
