"""The fast path: many sequences in one flat row of tokens, with attention left to a `Layout` that knows their bounds.

The model's code stays transformers' own. Only its attention function is replaced, and only where that is exact.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from realsys.models.cuda.transfer import upload
from realsys.models.loading import vocabulary_size
from realsys.models.packed_attention import PackedAttention, Segment
from realsys.models.vision import text_stack

_NAME = "realsys"
# What a model may pass to its attention function without changing the result.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits"}

Indices = list[int] | Tensor


class Layout(Protocol):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Each tensor, and the result, is [tokens, heads, head size]."""


class KVShape(NamedTuple):
    layers: int
    heads: int
    size: int


class _Unsupported(Exception):
    pass


def hidden_states(
    model: Any, ids: Indices, positions: Indices, layout: Layout, given: dict[int, Tensor] | None = None
) -> Tensor:
    """[tokens, hidden size]. The model's output embedding turns these into logits.

    `given` maps a start index in the row to embeddings that replace the tokens' own, such as a prompt with images.
    """
    row, places = (upload(values, model.device, torch.long)[None] for values in (ids, positions))
    inputs = {"input_ids": row}
    if given:
        inputs = {"inputs_embeds": model.get_input_embeddings()(row)}
        for start, embeddings in given.items():
            inputs["inputs_embeds"][0, start : start + len(embeddings)] = embeddings
    return text_stack(model)(**inputs, position_ids=places, use_cache=False, layout=layout)[0][0]


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attention within one sequence, of which `q` holds the last tokens and `k` and `v` all."""
    return PackedAttention([Segment(len(q), range(len(k)))])(q, k, v, scale, window)


def use_fast_path(model: Any) -> KVShape | None:
    """Switch the model's attention to `Layout`s and return its KV cache's shape, or None if it is unsupported."""
    # On an H100, SDPA prefers cuDNN, which builds a plan for each new shape. Nearly every sample has a new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    stack = text_stack(model)
    if stack is model:
        return None
    config, original = stack.config, stack.config._attn_implementation
    layer_types = set(getattr(config, "layer_types", None) or ())
    rope = str(getattr(config, "rope_parameters", None))
    if (
        not model._supports_attention_backend
        or layer_types - {"full_attention", "sliding_attention"}
        or "dynamic" in rope  # these two depend on the longest sequence of the batch
        or "longrope" in rope
    ):
        return None
    ids = [(7 + 13 * i) % vocabulary_size(model) for i in range(8)]
    with torch.no_grad():
        expected = _plain_hidden_states(model, ids)
        if expected is None:
            return None
        stack.set_attn_implementation(_NAME)
        trial = _Trial(5)
        try:
            found = hidden_states(model, ids[:2:-1] + ids, [*range(5), *range(8)], trial)[5:]
        except (_Unsupported, TypeError):
            found = None
    slides = "sliding_attention" in layer_types if layer_types else bool(getattr(config, "sliding_window", None))
    tolerance = 1e-4 if model.dtype is torch.float32 else 0.1
    if (
        found is not None
        and float((found - expected).norm()) <= tolerance * float(expected.norm())
        and trial.layers == list(range(config.num_hidden_layers))
        and len(trial.shapes) == 1
        and trial.saw_window == slides  # some models apply their window only through a mask
    ):
        return KVShape(len(trial.layers), *trial.shapes.pop())
    stack.set_attn_implementation(original)
    return None


def is_on_layouts(model: Any) -> bool:
    return text_stack(model).config._attn_implementation == _NAME


def _plain_hidden_states(model: Any, ids: list[int]) -> Tensor | None:
    """The last hidden states, if the logits are just a linear layer over them: not scaled, not capped."""
    head, row = model.get_output_embeddings(), torch.tensor([ids], device=model.device)
    if not isinstance(head, torch.nn.Linear) or head.bias is not None:
        return None
    hidden = text_stack(model)(input_ids=row, use_cache=False)[0]
    linear = torch.equal(head(hidden).float(), model(input_ids=row, use_cache=False).logits.float())
    return hidden[0] if linear else None


class _Trial:
    """A layout of two packed sequences, which records how the model calls attention."""

    def __init__(self, first: int) -> None:
        self._first = first
        self.layers: list[int] = []
        self.shapes: set[tuple[int, ...]] = set()
        self.saw_window = False

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        self.layers.append(layer)
        self.shapes |= {tuple(k.shape[1:]), tuple(v.shape[1:])}
        self.saw_window |= window is not None
        parts = (slice(self._first), slice(self._first, None))
        return torch.cat([causal_attention(q[part], k[part], v[part], scale, window) for part in parts])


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
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    changes = [name for name, value in others.items() if value is not None and name not in _HARMLESS]
    if layout is None or attention_mask is not None or changes or getattr(module, "layer_idx", None) is None:
        raise _Unsupported(f"this model's attention needs {changes or 'a mask, or gets no layout'}")
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return layout.attend(module.layer_idx, q, k, v, scaling, sliding_window)[None], None


AttentionInterface.register(_NAME, _attention)
