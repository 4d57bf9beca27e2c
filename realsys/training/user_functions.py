"""A user's own advantage or loss function. An error in one would recur after a restart, so it ends the run."""

import contextlib
import inspect
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from realsys.config import TrainerConfig
from realsys.config.base import FunctionConfig
from realsys.control.errors import describe, explain
from realsys.errors import ConfigError
from realsys.loading import accepted_arguments, load_object
from realsys.models.cuda.transfer import upload
from realsys.rollout.episode import Episode
from realsys.training.accumulator import MetricAccumulator
from realsys.training.packing import Item, masked

_EXTRAS = ("row", "messages")  # the rollout workers send these only on request
_CPU = torch.device("cpu")


class _UserFunction:
    """The function is given only the arguments that it names, so that later releases can offer more."""

    key: str
    basic: tuple[str, ...]
    on_request: tuple[str, ...]  # these cost a pass, a gradient or a transfer, so `**kwargs` does not get them

    def __init__(self, settings: FunctionConfig) -> None:
        self._spec, self._args = settings.path, settings.args
        offered = (*self.basic, *self.on_request)
        with self._as_config_error():
            self._function = load_object(self._spec)
            if not callable(self._function):
                raise ConfigError(f"it should be a function, not {self._function!r:.80}")
            if taken := [name for name in self._args if name in offered]:
                raise ConfigError(f"args may not have {taken[0]!r}, since realsys gives an argument of that name")
            signature = inspect.signature(self._function)
            self.names = set(accepted_arguments(self._function, dict.fromkeys(self.basic)))
            self.names |= signature.parameters.keys() & self.on_request
            try:
                signature.bind(**dict.fromkeys(self.names), **self._args)
            except TypeError as error:
                raise ConfigError(f"{error}. It can take, by keyword: {', '.join(offered)}, and its args") from None
        self.extras = [name for name in _EXTRAS if name in self.names]

    def _call(self, given: dict[str, Any], metrics: MetricAccumulator, device: torch.device) -> Any:
        """Returns the function's result, and records the metrics that it may return beside that."""
        result = self._function(**{name: given[name] for name in self.names}, **self._args)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return result
        for name, value in result[1].items():
            try:
                numbers = value if isinstance(value, Tensor) else upload(torch.tensor(value).float(), device)
            except (TypeError, ValueError, RuntimeError):
                raise ConfigError(
                    f"its metric {name!r:.40} should be a number or a tensor, not {value!r:.40}"
                ) from None
            if numbers.numel():  # a selection of tokens may be empty, and has no mean
                metrics.add({f"{self.key}/{name}": numbers.to(device, torch.float32)})
        return result[0]

    def _of_items(self, items: list[Item], device: torch.device) -> dict[str, Any]:
        """The named arguments that are read from samples of one episode. Their tokens are joined."""
        given = {name: json.loads(items[0].extras[name]) for name in self.extras}
        if "turns" in self.names:
            given["turns"] = upload([turn for item in items for turn in item.turns], device, torch.long)
        if "per_token" in self.names:
            samples = [item.sample for item in items]
            if any(sample.per_token.keys() != samples[0].per_token.keys() for sample in samples):
                raise ConfigError("it takes per_token, so all samples of an episode need the same names there")
            given["per_token"] = {
                name: upload([value for each in samples for value in masked(each.per_token[name], each)], device)
                for name in samples[0].per_token
            }
        return given

    @contextlib.contextmanager
    def _as_config_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise ConfigError(f"trainer.{self.key} ({self._spec}): {explain(*describe(error))}") from None


class UserAdvantage(_UserFunction):
    key, basic = "advantage", ("rewards", "episodes")
    on_request = ("row", "messages", "turns", "per_token", "entropy", "proximal_logprobs")

    def __call__(
        self, rewards: list[float | None], episodes: list[Episode], items: list[list[Item]], metrics: MetricAccumulator
    ) -> list[float | list[float]]:
        """For each episode of a group: a number, or one for each token of its `items`."""
        with self._as_config_error():
            by_episode = [self._of_episode(each) for each in items]
            given: dict[str, Any] = {name: [each[name] for each in by_episode] for name in by_episode[0]}
            given |= {"rewards": rewards[:], "episodes": episodes[:], "row": by_episode[0].get("row")}
            found, lengths = self._call(given, metrics, _CPU), [sum(item.length for item in each) for each in items]
            try:
                return [_checked(value, length) for value, length in zip(found, lengths, strict=True)]
            except (TypeError, ValueError, RuntimeError):
                raise ConfigError(
                    f"it should return a finite number for each of the rewards {rewards!r:.200}, or in its place one "
                    f"for each of the episode's tokens, of which they have {lengths!r:.200}; not {found!r:.200}"
                ) from None

    def _of_episode(self, items: list[Item]) -> dict[str, Any]:
        return self._of_items(items, _CPU) | {
            "entropy": torch.tensor([value for item in items for value in item.entropy]),
            "proximal_logprobs": torch.tensor([value for item in items for value in item.proximal]),
        }


def _checked(advantage: Any, tokens: int) -> float | list[float]:
    one: float | None
    try:
        one = float(advantage)
        values = [one]
    except (TypeError, ValueError, RuntimeError):
        one, values = None, torch.as_tensor(advantage, dtype=torch.float64).reshape(tokens).tolist()
    if not all(map(math.isfinite, values)):
        raise ValueError
    return values if one is None else one


class UserLoss(_UserFunction):
    key, basic = "loss", ("logprobs", "proximal_logprobs", "sampler_logprobs", "advantages")
    on_request = ("row", "messages", "turns", "per_token", "entropy")

    def __call__(
        self,
        current: Tensor,
        proximal: Tensor,
        behaviour: Tensor,
        advantage: Tensor,
        entropy: Tensor,
        items: list[Item],
        metrics: MetricAccumulator,
    ) -> Tensor:
        """The function gets one sample at a time, so that its result can't depend on the packing."""
        losses, lengths, device = [], [item.length for item in items], current.device
        # The trial below stops at these copies. On the originals it would set off the hooks of a sharded model.
        current, entropy = current.clone(), entropy.clone()
        tensors = zip((*self.basic, "entropy"), (current, proximal, behaviour, advantage, entropy), strict=True)
        columns = {name: tensor.split(lengths) for name, tensor in tensors if name in self.names}
        with self._as_config_error():
            for index, (item, length) in enumerate(zip(items, lengths, strict=True)):
                given = {name: parts[index].clone() for name, parts in columns.items()}  # the function may modify them
                loss = self._call(given | self._of_items([item], device), metrics, device)
                if not isinstance(loss, Tensor) or loss.shape != (length,):
                    found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
                    raise ConfigError(f"it should return a tensor with a loss for each of {length} tokens, not {found}")
                losses.append(loss)
            joined = torch.cat(losses)
            if not joined.requires_grad:
                raise ConfigError("its result has no gradient: it should be computed from logprobs, with torch")
            inputs = [current]
            if "entropy" in self.names:  # the head's backward pass expects a gradient of the log-probabilities too
                joined, inputs = joined + 0 * current, [current, entropy]
            # Some errors appear only in the backward pass. This one stops at the inputs, so it skips the model.
            torch.autograd.grad(joined.sum(), inputs, retain_graph=True, allow_unused=len(inputs) > 1)
        return joined


def load_user_functions(settings: TrainerConfig) -> list[_UserFunction]:
    """Raises ConfigError if the user's advantage or loss can't be imported, or its arguments don't fit."""
    return [(UserLoss if key == "loss" else UserAdvantage)(each) for key, each in settings.own_functions.items()]
