"""Which experts a model's routers chose, and forcing them to choose others, whatever the family's router computes.

A token's routing is one row: the chosen experts of each expert layer in turn, in one byte each, or two if there are
more than 256 experts.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from realsys.models.decoder import text_stack
from realsys.models.experts import is_experts
from realsys.models.loading import vocabulary_size
from realsys.models.trial import TrialFailed, check_close, passes_trial

_TRIAL_TOKENS = 6


class ExpertsCall(NamedTuple):
    """What one expert layer was called with."""

    module: Any
    experts: Tensor  # [tokens, k]
    weights: Tensor


class RoutingShape(NamedTuple):
    chosen: list[int]  # for each expert layer, how many experts a token passes through
    experts: int  # in the largest layer

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.experts <= 256 else torch.int16


_recorded: ContextVar[list[ExpertsCall] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[ExpertsCall]]:
    """Collects the choices of this thread's passes through models that `watch_routing` has prepared."""
    token = _recorded.set(choices := list[ExpertsCall]())
    try:
        yield choices
    finally:
        _recorded.reset(token)


def as_rows(choices: list[ExpertsCall], dtype: torch.dtype) -> Tensor:
    return torch.cat([choice.experts for choice in choices], 1).to(dtype)


def watch_routing(model: Any) -> RoutingShape | None:
    """Prepare for `recording`. None without experts. Call this after adding an adapter, before `use_fast_path`."""
    if not (layers := _expert_layers(model)):
        return None
    for module in layers:
        module.register_forward_pre_hook(_record, with_kwargs=True)
    choices = list[ExpertsCall]()

    def trial() -> None:
        choices.extend(_trial_pass(model))
        if len(choices) != len(layers) or any(choice.experts.shape[:-1] != (_TRIAL_TOKENS,) for choice in choices):
            raise TrialFailed("its expert layers don't each get every token once")

    if not passes_trial("recording the chosen experts", "there is no routing replay and no load metric", trial):
        return None
    most = max(len(_unwrapped(module).down_proj) for module in layers)
    return RoutingShape([choice.experts.shape[1] for choice in choices], most)


def _unwrapped(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _expert_layers(model: Any) -> dict[Any, Any]:
    """Each experts module, or peft's outermost wrapper of it, and the block that calls it."""
    blocks = (block for block in text_stack(model).modules() if _unwrapped(block) is block)
    return {child: block for block in blocks for child in block.children() if is_experts(_unwrapped(child))}


def _record(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (choices := _recorded.get()) is not None:
        _, experts, weights = *args, *kwargs.values()
        choices.append(ExpertsCall(module, experts, weights))


@torch.no_grad()
def _trial_pass(model: Any) -> list[ExpertsCall]:
    ids = [(7 + 13 * i) % vocabulary_size(model) for i in range(_TRIAL_TOKENS)]
    with recording() as choices:
        text_stack(model)(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    return choices


class ForcedRouter(TorchFunctionMode):
    """Replaces the result of the `topk` by which a router picks experts. The router's own code makes their weights.

    So the weights and their gradients are right for a softmax before or after the `topk`, a sigmoid, groups and biases.
    """

    def __init__(self) -> None:
        super().__init__()
        self.forced: Tensor | None = None  # [tokens, k]. Where it is negative, the router chooses
        self.own: list[Tensor] = []  # the result of each `topk` in the last pass that was forced
        self.decisive = -1  # the index in `own` of the `topk` that picks experts; others pick groups of experts
        self._masked: tuple[Tensor, Tensor] | None = None  # the last `masked_fill`: its result, and its input

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.forced is None:
            return forward(*args, **kwargs)
        self.own = []
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill):
            self._masked = result, args[0]
        if func not in (torch.topk, Tensor.topk):
            return result
        self.own.append(result.indices)
        if len(self.own) - 1 != self.decisive:
            return result
        assert self.forced is not None
        forced, scores = self.forced.view(result.indices.shape), args[0]
        if self._masked and self._masked[0] is scores:  # a forced expert may be in a group that the router left out
            scores = self._masked[1]
        self._masked = None
        indices = torch.where(forced < 0, result.indices, forced)
        return torch.return_types.topk((scores.gather(-1, indices), indices))


def forcible_routers(model: Any) -> list[ForcedRouter]:
    """One for each expert layer, in the order of a row of routing. Raises TrialFailed if they can't be forced."""
    routers = {}
    for module, block in _expert_layers(model).items():
        own = (child for name, child in block.named_children() if name in ("gate", "router"))
        scope = next((child for child in own if not isinstance(_unwrapped(child), torch.nn.Linear)), block)
        routers[module] = router = ForcedRouter()
        scope.forward = functools.partial(router.run, scope.forward)
        router.forced = torch.empty(0)  # no `topk` is decisive yet, so the first pass only watches
    try:
        free = _trial_pass(model)
        # Force the first tokens to the experts that they had, and the last ones to others.
        half = _TRIAL_TOKENS // 2
        for module, experts, _ in free:
            router = routers[module]
            same = [at for at, own in enumerate(router.own) if torch.equal(own.flatten(), experts.flatten())]
            if not same:
                raise TrialFailed("its router does not pick experts with topk")
            router.decisive = same[-1]
            router.forced = torch.cat([experts[:half], (experts[half:] + 1) % len(_unwrapped(module).down_proj)])
        for before, after in zip(free, _trial_pass(model), strict=True):
            forced = routers[before.module].forced
            if forced is None or not torch.equal(after.experts, forced):
                raise TrialFailed("its router does not keep the experts that it is given")
            check_close(after.weights[:half], before.weights[:half], 1e-4 if model.dtype is torch.float32 else 0.1)
    finally:
        for router in routers.values():
            router.forced = None
    return [routers[choice.module] for choice in free]
