"""Mixtures of experts: an implementation of transformers' experts interface that uses grouped products.

transformers stores a layer's experts in one module, with a 3-D parameter for each projection. That module is called
with the tokens, the experts that the router chose for each, and their weights.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from realsys.models.grouped import check_grouped_product, grouped_product
from realsys.models.trial import check_close, passes_trial

_NAME = "realsys"
_SUMS = "realsys_gradient_sums"
_FALLBACK = "transformers' own experts run"


class _Factors(NamedTuple):
    """A LoRA adapter of one projection, for all experts."""

    down: Tensor  # [experts, rank, inputs]
    up: Tensor  # [experts, outputs, rank]
    scale: float


def is_experts(module: Any) -> bool:
    """Whether `module` goes through the experts interface, whose decorator sets these attributes."""
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys() and hasattr(module, "down_proj")


def use_grouped_experts(model: Any, device: torch.device | None = None) -> None:
    """Switch the model's experts to grouped products, if those pass their trials. Call this after adding an adapter.

    `device` is where the model will run, if it is not there yet.
    """
    if not (layers := [module for module in model.modules() if is_experts(module)]):
        return
    for wrapper in filter(_adapts_parameter, model.modules()):
        forward = _adapted_experts if is_experts(wrapper.get_base_layer()) else _adapted_router
        wrapper.forward = functools.partial(forward, wrapper)
    if _has_grouped_product(device or model.device, model.dtype) and passes_trial(
        "the grouped experts", _FALLBACK, functools.partial(_check_layers, layers)
    ):
        for experts in layers:
            experts.config._experts_implementation_internal = _NAME


def sum_gradients_in(experts: Any, sums: Mapping[Tensor, Tensor]) -> None:
    """Have the backward pass add each projection's gradient straight to its entry in `sums`."""
    vars(experts)[_SUMS] = {name: sums.get(each) for name, each in experts.named_parameters(recurse=False)}


def _grouped_experts(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    adapters: Mapping[str, _Factors] | None = None,
) -> Tensor:
    tokens, device = len(hidden_states), hidden_states.device
    ids, order = top_k_index.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    ends = torch.searchsorted(ids, torch.arange(len(experts.down_proj), device=device), right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        weight, total = getattr(experts, name), vars(experts).get(_SUMS, {}).get(name)
        if experts.is_transposed:
            weight, total = weight.mT, None if total is None else total.mT
        out = grouped_product(rows, weight, ends, total)
        if experts.has_bias:  # as a product with ones, so that its gradient too is summed in float32
            out = out + grouped_product(rows.new_ones(len(rows), 1), getattr(experts, f"{name}_bias")[..., None], ends)
        if lora := (adapters or {}).get(name):
            out = out.add(grouped_product(grouped_product(rows, lora.down, ends), lora.up, ends), alpha=lora.scale)
        return out

    rows = _Spread.apply(hidden_states.to(experts.down_proj.dtype), order // top_k_index.shape[1], places)
    if experts.has_gate:
        rows = experts._apply_gate(project("gate_up_proj", rows))
    else:
        rows = experts.act_fn(project("up_proj", rows))
    rows = project("down_proj", rows)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    by_token = rows.index_select(0, places).view(tokens, -1, rows.shape[1])
    return (by_token * top_k_weights.to(rows.dtype)[..., None]).sum(1).to(hidden_states.dtype)


class _Spread(torch.autograd.Function):
    """A copy of each token for each of its experts.

    The backward pass of `index_select` would add the copies' gradients in bfloat16, and on a GPU in any order.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.tokens = places, len(x)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.places).view(ctx.tokens, -1, grad.shape[1]).sum(1), None, None


def _adapts_parameter(module: Any) -> bool:
    """Whether `module` is peft's `ParamWrapper`. Wrappers nest, with one for each adapted parameter."""
    return hasattr(module, "parameter_name") and hasattr(module, "lora_A")


def lora_factors(wrapper: Any, dtype: torch.dtype, matrices: tuple[Tensor, Tensor] | None = None) -> _Factors:
    """peft stores all experts' factors in two `matrices`. The expert is A's slowest index, and B's fastest."""
    matrices = matrices or (wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight)
    down, up = (each.to(dtype) for each in matrices)
    count = wrapper.num_experts
    up = up.view(len(up), -1, count).permute(2, 0, 1).contiguous()
    return _Factors(down.view(count, -1, down.shape[1]), up, wrapper.scaling["default"])


def _adapted_experts(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    """peft would add the adapter to a copy of all experts' weights in each pass, and keep that for the backward pass.

    In bfloat16, that sum would also round small changes away.
    """
    experts = wrapper.get_base_layer()
    if wrapper.disable_adapters or experts.config._experts_implementation != _NAME:
        return type(wrapper).forward(wrapper, *args, **kwargs)
    adapters = {
        each.parameter_name: lora_factors(each, experts.down_proj.dtype)
        for each in filter(_adapts_parameter, wrapper.modules())
    }
    return _grouped_experts(experts, *args, **kwargs, adapters=adapters)


def _adapted_router(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """peft would change the router's class and submodules in each pass, while another thread may be listing them."""
    router, name = wrapper.base_layer, wrapper.parameter_name
    if wrapper.disable_adapters:
        return router(*args, **kwargs)
    weight, lora = getattr(router, name), lora_factors(wrapper, torch.float32)
    adapted = torch.addmm(weight.float(), lora.up[0], lora.down[0], alpha=lora.scale).to(weight.dtype)
    return torch.func.functional_call(router, {name: adapted}, args, kwargs)


@functools.cache
def _has_grouped_product(device: torch.device, dtype: torch.dtype) -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        return passes_trial("the grouped product", _FALLBACK, lambda: check_grouped_product(device, dtype))


@torch.no_grad()
def _check_layers(layers: list[Any]) -> None:
    """Compare one layer of each class and shape with transformers' own, which makes a product for each token."""
    for experts in {(type(each), each.down_proj.shape): each for each in layers}.values():
        weight, generator = experts.down_proj, torch.Generator().manual_seed(0)
        x = torch.randn(5, weight.shape[2 if experts.is_transposed else 1], generator=generator).to(weight)
        shares, chosen = torch.rand(5, len(weight), generator=generator).topk(min(2, len(weight)))
        inputs = x, chosen.to(weight.device), shares.to(weight)
        own, results = experts.config._experts_implementation, []
        try:
            for name in (_NAME, "batched_mm"):
                experts.config._experts_implementation_internal = name
                results.append(experts(*inputs))
        finally:
            experts.config._experts_implementation_internal = own
        check_close(results[0], results[1], 1e-4 if weight.dtype is torch.float32 else 3e-2)


ALL_EXPERTS_FUNCTIONS.register(_NAME, _grouped_experts)
