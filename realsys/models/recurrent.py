"""The fast path of hybrids, whose mixers carry a state along the sequence: convolutions, the delta rule and Mamba-2.

A mixer's `forward` stays transformers' own, and runs once over the whole row of tokens. Only the functions in it that
cross tokens are replaced. They go to the layout's `Recurrence`, which knows the sequences' bounds and states.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from realsys.models.chunked_scans import CHUNK, Chunked, choose_scan
from realsys.models.elementwise import with_globals

# The `layer_types` of hybrids' layers.
LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}

StateKey = tuple[int, str]  # a layer's index, and which of its states is meant
# One sequence's states: [width - 1, channels] for a convolution, and [heads, key size, value size] for a scan.
StateShapes = dict[StateKey, tuple[int, ...]]


class Convolution(NamedTuple):
    """A causal depthwise convolution. Its state is the inputs of the last `width - 1` tokens."""

    x: Tensor  # [tokens, channels]
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    # transformers' function, or causal-conv1d's kernel, for one sequence: from [tokens, channels] to the same.
    whole: Callable[[Tensor], Tensor]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.weight.shape[1] - 1, len(self.weight)


class Scan(NamedTuple):
    """A linear recurrence with a matrix S for each head. A token whose inputs are all zero leaves S as it is.

    For each token, S is multiplied by exp(log_decay), gains outer(k, rate * v), and gives the output q @ S.
    The delta rule first normalises q and k, and subtracts k @ S from v.
    """

    q: Tensor  # [tokens, key heads, key size]; consecutive heads share a key head
    k: Tensor
    v: Tensor  # [tokens, heads, value size]
    log_decay: Tensor  # [tokens, heads], or [tokens, heads, key size]
    rate: Tensor  # [tokens, heads]
    delta_rule: bool
    chunked: Chunked

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.log_decay, self.rate

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.v.shape[1], self.k.shape[2], self.v.shape[2]


class Recurrence(Protocol):
    def convolve(self, key: StateKey, convolution: Convolution) -> Tensor:
        """Returns [tokens, channels]."""

    def scan(self, key: StateKey, scan: Scan) -> Tensor:
        """Returns [tokens, heads, value size]."""


def route_mixers(stack: Any) -> None:
    """Send each mixer to the layout of the passes that have one. In other passes it runs as before."""
    for module in stack.modules():
        if _routed_forward(module.__class__):
            module.forward = functools.partial(_forward, module)


def count_states(stack: Any, ids: list[int]) -> int:
    """How many states transformers' own cache holds. One that bypassed the layout would leak between sequences."""
    out = stack(input_ids=torch.tensor([ids], device=stack.device), use_cache=True)
    caches = [each for each in out.values() if hasattr(each, "layers")]
    layers = [layer for cache in caches for layer in cache.layers]
    held = [getattr(layer, name, {}) for layer in layers for name in ("conv_states", "recurrent_states")]
    return sum(state is not None for states in held for state in states.values())


class _Mixer(NamedTuple):
    """What the replaced functions need. It reaches them among the keyword arguments that a mixer passes on."""

    layer: int
    recurrence: Recurrence

    def scan(self, scan: Scan) -> Tensor:
        return self.recurrence.scan((self.layer, "scan"), scan)


def _forward(module: Any, *args: Any, layout: Any = None, **options: Any) -> Any:
    forward = _routed_forward(module.__class__)
    if layout is None or forward is None:
        return type(module).forward(module, *args, **options)
    return forward(module, *args, **options, mixer=_Mixer(module.layer_idx, layout.recurrence))


def _convolution(
    names: dict[str, Any],
    conv1d: Any,
    x: Tensor,
    cache: None,
    layer: int,
    activation: str | None = None,
    state_idx: int = 0,
    *,
    mixer: _Mixer,
    **_: Any,
) -> Tensor:
    weight, bias = conv1d.weight.squeeze(1), conv1d.bias

    def whole(tokens: Tensor) -> Tensor:
        return names["causal_conv1d_fn"](tokens.T[None], weight, bias)[0].T

    out = mixer.recurrence.convolve((layer, f"convolution {state_idx}"), Convolution(x[0].T, weight, bias, whole))
    return (_activation(activation)(out) if activation else out).T[None]


def _delta_rule(
    name: str, names: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def call(function: Any, is_kernel: bool, *arguments: Any) -> Any:
        q, k, v, g, beta, state = arguments
        settings = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return function(q, k, v, g=g, beta=beta, **settings)

    inputs = q[0], k[0], v[0], g[0], beta[0]
    return options["mixer"].scan(Scan(*inputs, True, choose_scan("fla", names[name], call, inputs)))[None], None


def _mamba2(
    names: dict[str, Any], module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **options: Any
) -> Tensor:
    a = -module.A_log.float().exp()

    def call(function: Any, is_kernel: bool, *arguments: Any) -> Any:
        c, b, x, _, dt, state = arguments
        first = None if state is None else state.mT.contiguous()  # Mamba-2 keeps [value size, key size]
        # torch's code is quadratic in the chunk, which configs size for the kernel.
        chunk = module.chunk_size if is_kernel else min(module.chunk_size, CHUNK)
        out, last = function(x, dt, a, b, c, chunk_size=chunk, initial_states=first, return_final_states=True)
        return out, last.mT

    x, groups = x[0].unflatten(1, (module.num_heads, -1)), (module.n_groups, -1)
    dt = F.softplus(dt[0].float() + module.dt_bias).clamp(*module.time_step_limit)
    inputs = c[0].unflatten(1, groups), b[0].unflatten(1, groups), x, dt * a, dt
    scan = Scan(*inputs, False, choose_scan("mamba_ssm", names["mamba2_chunk_scan"], call, inputs))
    return options["mixer"].scan(scan).addcmul(module.D[:, None], x).flatten(1)[None]


# By the names that transformers gives these functions in each model's file. Each gets that file's names first.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": functools.partial(_delta_rule, "torch_chunk_gated_delta_rule"),
    "chunk_kimi_delta_attention": functools.partial(_delta_rule, "chunk_kimi_delta_attention"),
    "mamba2_scan_forward": _mamba2,
}


@functools.cache
def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return ACT2FN[name]  # each look-up builds a module


@functools.cache
def _routed_forward(kind: Any) -> Callable[..., Any] | None:
    """A copy of a mixer class's `forward` that calls our functions, or None for another class. Nothing is patched."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, types.FunctionType) or not _REPLACEMENTS.keys() & set(forward.__code__.co_names):
        return None
    names = forward.__globals__
    return with_globals(forward, {name: functools.partial(ours, names) for name, ours in _REPLACEMENTS.items()})
