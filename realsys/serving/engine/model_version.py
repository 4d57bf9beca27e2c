"""One version of the model's weights, which can be prepared while another version serves."""

import collections
import copy
import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention import Indices, Layout, causal_attention, hidden_states, is_on_layouts
from realsys.models.attention_options import AttentionOptions
from realsys.models.cpu.linear import fast_linear
from realsys.models.cuda.transfer import upload
from realsys.models.decoder import text_stack
from realsys.models.head import use_float32_logits
from realsys.models.image_inputs import ImageRows, ImageSpans, images_inserted
from realsys.models.packed_attention import PackedAttention, Segment
from realsys.models.packed_recurrence import SingleRecurrence
from realsys.models.vision import Images

_SCORE_CHUNK_TOKENS = 256


class SkeletonPool:
    """A pool of skeletons: copies of a model's modules, without weights.

    Skeletons are reused, because a deep copy holds the GIL for as long as a decode step takes.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._spare = collections.deque[Any]()

    def preallocate(self) -> None:
        """Make spare skeletons before serving starts, so that even the first updates need no deep copy."""
        self._spare.extend(self._copy() for _ in range(2))

    def take(self) -> Any:
        try:
            return self._spare.pop()
        except IndexError:
            return self._copy()

    def release(self, skeleton: Any) -> None:
        for layer in skeleton.modules():
            if type(layer) is torch.nn.Linear:
                vars(layer).pop("forward", None)
        for parameter in skeleton.parameters():
            parameter.data = parameter.new_empty(0)
        self._spare.append(skeleton)

    def _copy(self) -> Any:
        memo: dict[int, Any] = {id(own): own for own in self.model.buffers()}
        memo[id(self.model.config)] = self.model.config
        memo |= {id(own): torch.nn.Parameter(own.new_empty(0), requires_grad=False) for own in self.model.parameters()}
        return copy.deepcopy(self.model, memo)


class ModelVersion:
    """A model with one version's weights, ready to compute."""

    def __init__(self, model: Any) -> None:
        self.model = model
        if model.dtype is not torch.float32:
            use_float32_logits(model)

    @functools.cached_property
    def batched(self) -> bool:
        return is_on_layouts(self.model)

    @torch.inference_mode()
    def score(self, ids: list[int], images: Images | None = None, start: int = 1) -> list[float]:
        """The log-probability of each token after the first, or 0 if it is before `start`.

        It needs no room in the cache, so it never waits.
        """
        spans, skipped = ImageSpans.encoded(self.model, images), [0.0] * (start - 1)
        if not self.batched:
            row = torch.tensor([ids], device=self.model.device)
            with images_inserted(self.model, spans, len(ids)):
                logits = self.model(input_ids=row, use_cache=False).logits[0]
            return skipped + chosen_logprobs(logits[start - 1 : -1].split(_SCORE_CHUNK_TOKENS), ids[start:])
        hidden = self.hidden(ids, spans.positions(0, len(ids)), UncachedLayout(), spans.rows(self.model, 0, len(ids)))
        chunks = hidden[start - 1 : -1].split(_SCORE_CHUNK_TOKENS)
        return skipped + chosen_logprobs(map(self.logits, chunks), ids[start:])

    @torch.inference_mode()
    def score_together(self, sequences: list[list[int]], start: int) -> list[list[float]]:
        """As `score`, in one pass, for sequences whose first `start` tokens are the same and are computed once.

        Only for the fast path of a model without recurrent layers, and without images.
        """
        shared = range(start - 1)
        ids, positions, segments = sequences[0][: start - 1], list(shared), [Segment(len(shared), shared)]
        for each in sequences:
            own = each[start - 1 : -1]
            segments.append(Segment(len(own), range(len(ids), len(ids) + len(own)), (shared,)))
            ids, positions = ids + own, [*positions, *range(start - 1, len(each) - 1)]
        chunks = self.hidden(ids, positions, SharedPrefixLayout(segments), [])[start - 1 :].split(_SCORE_CHUNK_TOKENS)
        found = iter(chosen_logprobs(map(self.logits, chunks), [token for each in sequences for token in each[start:]]))
        return [[0.0] * (start - 1) + list(itertools.islice(found, len(each) - start)) for each in sequences]

    def hidden(self, ids: Indices, positions: Indices, layout: Layout, images: list[ImageRows]) -> Tensor:
        return hidden_states(self.model, ids, positions, layout, images)

    def logits(self, states: Tensor) -> Tensor:
        """Float32 logits from a runner's hidden `states`.

        On the plain path, `states` are already the model's logits.
        """
        if not self.batched:
            return states.float()
        head = self.model.get_output_embeddings()
        return head.logit_transform.apply_(head(states).float())


class PooledVersion(ModelVersion):
    """A skeleton from the pool, filled with `weights`, and with the model's own tensors where `weights` has none.

    Everything derived from the weights is built here, so nothing stale can outlive its version.
    """

    def __init__(self, skeletons: SkeletonPool, weights: Mapping[str, Tensor]) -> None:
        model, parameters = skeletons.take(), skeletons.model.named_parameters()
        weakref.finalize(self, skeletons.release, model).atexit = False
        self.weights = {name: weights.get(name, own).detach().to(own.device) for name, own in parameters}
        for name, parameter in model.named_parameters():
            parameter.data = self.weights[name]
        super().__init__(model)
        for layer in (*text_stack(model).modules(), model.get_output_embeddings()) if self.batched else ():
            plain = type(layer) is torch.nn.Linear and "forward" not in vars(layer)
            if plain and (forward := fast_linear(layer.weight, layer.bias)):
                vars(layer)["forward"] = forward


class UncachedLayout:
    """The layout of one sequence that needs no cache."""

    recurrence = SingleRecurrence()

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return causal_attention(q, k, v, options)

    def sequence_kv(self, layer: int, k: Tensor, v: Tensor, row: int, length: int) -> tuple[Tensor, Tensor]:
        return k[:length], v[:length]


class SharedPrefixLayout(UncachedLayout):
    def __init__(self, segments: list[Segment]) -> None:
        self._attention = PackedAttention(segments)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return self._attention(q, k, v, options)


def chosen_logprobs(logits: Iterable[Tensor], targets: list[int]) -> list[float]:
    found: list[float] = []
    for chunk in logits:
        ids = upload(targets[len(found) : len(found) + len(chunk)], chunk.device, torch.long)
        found += chunk.float().log_softmax(-1).gather(1, ids[:, None]).flatten().tolist()
    return found
