"""One version of the model, made ready while another serves."""

import copy
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention import causal_attention, hidden_states
from realsys.models.vision import Images, embed, text_stack
from realsys.serving.linear import fast_linear

_SCORED_AT_ONCE = 256


class Replica:
    """A copy of `model`'s modules around `weights`, and around the model's own tensors where `weights` has none.

    Whatever is derived from weights is derived here, so that nothing of one version can outlive it.
    """

    def __init__(self, model: Any, weights: Mapping[str, Tensor], batched: bool) -> None:
        self.batched = batched
        self.weights = {name: weights.get(name, own).detach().to(own.device) for name, own in model.named_parameters()}
        given: dict[int, Any] = {id(each): each for each in (model.config, *model.buffers())}
        for name, own in model.named_parameters():
            given[id(own)] = torch.nn.Parameter(self.weights[name], requires_grad=False)
        self.model = copy.deepcopy(model, given)
        weakref.finalize(self, _dismantle, list(self.model.modules()))
        for layer in (*text_stack(self.model).modules(), self.model.get_output_embeddings()) if batched else ():
            if type(layer) is torch.nn.Linear and (forward := fast_linear(layer.weight, layer.bias)):
                vars(layer)["forward"] = forward

    @torch.inference_mode()
    def score(self, ids: list[int], images: Images | None = None) -> list[float]:
        """The log-probability of each token after the first. It needs no room in the cache, so it never waits."""
        if not self.batched:
            row = torch.tensor([ids], device=self.model.device)
            logits = self.model(input_ids=row, use_cache=False, **self.pixels(images)).logits[0]
            return _chosen(logits[:-1].split(_SCORED_AT_ONCE), ids[1:])
        given = {0: embed(self.model, ids, images)} if images else {}
        hidden = hidden_states(self.model, ids, list(range(len(ids))), _Alone(), given)
        return _chosen(map(self.model.get_output_embeddings(), hidden[:-1].split(_SCORED_AT_ONCE)), ids[1:])

    def pixels(self, images: Images | None) -> dict[str, Tensor]:
        return images.inputs_for(self.model) if images else {}


def _dismantle(modules: list[torch.nn.Module]) -> None:
    """Modules can be in cycles, which would keep a whole version in memory until Python's next full collection."""
    for module in modules:
        vars(module).clear()


class _Alone:
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        return causal_attention(q, k, v, scale, window)


def _chosen(logits: Iterable[Tensor], targets: list[int]) -> list[float]:
    found: list[float] = []
    for chunk in logits:
        ids = torch.tensor(targets[len(found) : len(found) + len(chunk)], dtype=torch.long, device=chunk.device)
        found += chunk.float().log_softmax(-1).gather(1, ids[:, None]).flatten().tolist()
    return found
