"""The fast path: many sequences in one flat row of tokens, with attention left to a `Layout` that knows their bounds.

The model's code stays transformers' own. Only its attention function is replaced, and only where that is exact.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from realsys.models import latent_attention, recurrent
from realsys.models.attention_options import AttentionOptions, AttentionShape
from realsys.models.cuda.transfer import upload
from realsys.models.decoder import text_stack
from realsys.models.head import measure_logit_transform
from realsys.models.image_inputs import ImageRows, stack_inputs, with_image_attention
from realsys.models.loading import vocabulary_size
from realsys.models.packed_attention import PackedAttention, Segment
from realsys.models.packed_recurrence import TrialRecurrence
from realsys.models.prefix_tree import Branch, PrefixTree
from realsys.models.trial import TrialFailed, check_close

_NAME = "realsys"
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "hybrid"}  # the last has a mixer beside its attention
# What a model may pass to its attention function without changing the result.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits"}

Indices = list[int] | Tensor


class Layout(Protocol):
    @property
    def recurrence(self) -> recurrent.Recurrence:
        """What computes a hybrid's convolutions and scans."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Each tensor is [tokens, heads, head size]. The result has the heads of `q` and the head size of `v`."""


class KVShape(NamedTuple):
    """The layers that call attention, by their index in the model."""

    layers: dict[int, AttentionShape]
    shared: dict[int, int]  # for a layer that has no keys and values of its own, the layer whose it reads


class FastPath(NamedTuple):
    kv: KVShape
    states: recurrent.StateShapes  # empty unless the model is a hybrid


class PlainPath(NamedTuple):
    reason: str  # completes "the model takes the plain path because"


class Unsupported(Exception):
    """The fast path can't run this model exactly. The message is a `PlainPath`'s reason."""


def hidden_states(
    model: Any, ids: Indices, positions: Indices, layout: Layout, images: Sequence[ImageRows] = ()
) -> Tensor:
    """[tokens, hidden size]. The model's output embedding turns these into logits. `positions` are for RoPE."""
    row, places = (upload(values, model.device, torch.long)[None] for values in (ids, positions))
    inputs, layout = stack_inputs(model, row, places, images), with_image_attention(model, layout, images)
    return text_stack(model)(**inputs, use_cache=False, layout=layout)[0][0]


def causal_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    """Attention within one sequence, of which `q` holds the last tokens and `k` and `v` all."""
    return PackedAttention([Segment(len(q), range(len(k)))])(q, k, v, options)


def use_fast_path(model: Any, decoding: bool = False) -> FastPath | PlainPath:
    """Switch the model's attention to `Layout`s, if a trial shows that the results stay the same.

    With `decoding`, latent attention gives a layout its latent, in place of the far larger keys and values.
    """
    # On an H100, SDPA prefers cuDNN, which builds a plan for each new shape. Nearly every sample has a new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    stack = text_stack(model)
    # transformers' SDPA ignores a soft cap on the scores. Only its eager attention computes such a model.
    plain = "eager" if getattr(stack.config, "attn_logit_softcapping", None) else stack.config._attn_implementation
    try:
        with contextlib.ExitStack() as undo, torch.no_grad():
            _set_attention(stack, plain)
            _check_config(model)
            ids = [(7 + 13 * i) % vocabulary_size(model) for i in range(8)]
            expected = _plain_hidden_states(model, ids)
            states = recurrent.count_states(stack, ids) if _is_hybrid(stack.config) else 0
            undo.callback(_set_attention, stack, plain)
            _set_attention(stack, _NAME)
            for module in latent_attention.latent_layers(stack) if decoding else ():
                undo.callback(latent_attention.expand_latent, module)
                latent_attention.keep_latent(module)
            recurrent.route_mixers(stack)
            trial = _run_trial(model, ids, expected, states)
            undo.pop_all()
    except Unsupported as error:
        return PlainPath(str(error))
    _fix_rotary_frequencies(stack)
    return FastPath(trial.kv, trial.recurrence.shapes)


def is_on_layouts(model: Any) -> bool:
    return text_stack(model).config._attn_implementation == _NAME


def _set_attention(stack: Any, name: str) -> None:
    if stack.config._attn_implementation != name:
        stack.set_attn_implementation(name)


def _fix_rotary_frequencies(stack: Any) -> None:
    """LongRoPE and dynamic RoPE choose their frequencies by a row's highest position, which a CUDA graph can't read.

    The context ends before they would change (see `context_range`), so those of the trial's short row stay.
    """

    def fixed(kind: str) -> str:
        return "default" if kind == "longrope" or "dynamic" in kind else kind

    for module in stack.modules():
        if isinstance(kinds := getattr(module, "rope_type", None), str):
            module.rope_type = fixed(kinds)
        elif isinstance(kinds, dict):
            module.rope_type = {layer_type: fixed(kind) for layer_type, kind in kinds.items()}


def _layer_types(config: Any) -> list[str]:
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def _is_hybrid(config: Any) -> bool:
    types = set(_layer_types(config))
    return bool(types & recurrent.LAYER_TYPES and types & _ATTENTION_TYPES)


def _check_config(model: Any) -> None:
    stack = text_stack(model)
    # Most hybrids use the interface without declaring it. The trial shows whether they do.
    if stack is model or not (model._supports_attention_backend or _is_hybrid(stack.config)):
        raise Unsupported("its code does not use transformers' attention interface")
    if others := set(_layer_types(stack.config)) - _ATTENTION_TYPES - recurrent.LAYER_TYPES:
        raise Unsupported(f"it has layers of the type {', '.join(sorted(others))}")


def _plain_hidden_states(model: Any, ids: list[int]) -> Tensor:
    row = torch.tensor([ids], device=model.device)
    hidden = text_stack(model)(input_ids=row, use_cache=False)[0]
    if not measure_logit_transform(model, row, hidden):
        raise Unsupported("its logits are more than a linear layer with a scale and a soft cap")
    return hidden[0]


def _run_trial(model: Any, ids: list[int], expected: Tensor, states: int) -> "_Trial":
    """Run `ids` behind another sequence in one row. Their hidden states must be the `expected` ones.

    All of the model's recurrent `states` must go through the layout.
    """
    other = ids[:2:-1]
    trial = _Trial(len(other), len(ids))
    try:
        found = hidden_states(model, other + ids, [*range(len(other)), *range(len(ids))], trial)[len(other) :]
        if len(trial.recurrence.shapes) != states:
            raise Unsupported("it has recurrent layers of an unknown kind")
        check_close(found, expected, 1e-4 if model.dtype is torch.float32 else 0.1)
    except (TypeError, TrialFailed) as error:
        raise Unsupported(f"it fails a trial with two sequences in one row ({error})") from None
    types = _layer_types(text_stack(model).config)
    if list(trial.kv.layers) != [index for index, kind in enumerate(types) if kind in _ATTENTION_TYPES]:
        raise Unsupported("some of its layers compute attention in their own way")
    if trial.windowed != {index for index, kind in enumerate(types) if kind == "sliding_attention"}:
        raise Unsupported("it applies its sliding window only through a mask")
    return trial


class _Trial:
    """A layout of two packed sequences, which records how the model calls attention."""

    def __init__(self, first: int, second: int) -> None:
        half = second // 2  # the second has two parts, so that a state is also handed on
        self.recurrence = TrialRecurrence(PrefixTree([Branch(0, first), Branch(0, half), Branch(half, second - half)]))
        self._parts = slice(first), slice(first, None)
        self._inputs: dict[int, tuple[Tensor, Tensor]] = {}
        self.kv = KVShape({}, {})
        self.windowed: set[int] = set()

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if layer in self.kv.layers:
            raise Unsupported("one of its layers calls attention more than once")
        latent = v.shape[2] < k.shape[2] and _same_view(v, k[..., : v.shape[2]])
        sizes = q.shape[1], k.shape[1], k.shape[2], v.shape[2]
        self.kv.layers[layer] = AttentionShape(*sizes, latent, bool(options.softcap), options.sinks is not None)
        for earlier, (keys, values) in self._inputs.items():
            if _same_view(k, keys) and _same_view(v, values):
                self.kv.shared.setdefault(layer, earlier)
        self._inputs[layer] = k, v
        if options.window:
            self.windowed.add(layer)
        return torch.cat([causal_attention(q[part], k[part], v[part], options) for part in self._parts])


def _same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    if changes := [name for name, value in others.items() if value is not None and name not in _HARMLESS]:
        raise Unsupported(f"its attention takes {', '.join(changes)}")
    if attention_mask is not None:
        raise Unsupported("its attention takes a mask of its own")
    if layout is None or getattr(module, "layer_idx", None) is None:
        raise Unsupported("its layers don't pass their arguments or their index on to attention")
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    options = AttentionOptions(scaling, sliding_window, softcap, s_aux)
    if not latent_attention.keeps_latent(module):
        return layout.attend(module.layer_idx, q, k, v, options)[None], None
    options = options._replace(scale=options.scale_for(q))
    out = layout.attend(module.layer_idx, latent_attention.latent_queries(module, q), k, v, options)
    return latent_attention.expanded_values(module, out)[None], None


AttentionInterface.register(_NAME, _attention)
