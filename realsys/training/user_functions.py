"""A user's own advantage or loss function. An error in one would recur after a restart, so it ends the run."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from realsys.control.errors import describe, explain
from realsys.errors import ConfigError
from realsys.loading import accepted_arguments, load_object
from realsys.rollout.episode import Episode


class _UserFunction:
    """The function is given only the arguments that it names, so that later releases can offer more."""

    key: str
    offered: tuple[str, ...]

    def __init__(self, spec: str) -> None:
        self._spec = spec
        with self._as_config_error():
            self._function = load_object(spec)
            if not callable(self._function):
                raise ConfigError(f"it should be a function, not {self._function!r:.80}")
            self._names = list(accepted_arguments(self._function, dict.fromkeys(self.offered)))
            try:
                inspect.signature(self._function).bind(**dict.fromkeys(self._names))
            except TypeError as error:
                raise ConfigError(f"{error}. It can take, by keyword: {', '.join(self.offered)}") from None

    def _call(self, *values: Any) -> Any:
        given = dict(zip(self.offered, values, strict=True))
        return self._function(**{name: given[name] for name in self._names})

    @contextlib.contextmanager
    def _as_config_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise ConfigError(f"trainer.{self.key} ({self._spec}): {explain(*describe(error))}") from None


class UserAdvantage(_UserFunction):
    key, offered = "advantage", ("rewards", "episodes")

    def __call__(self, rewards: list[float], episodes: list[Episode]) -> list[float]:
        with self._as_config_error():
            found = self._call(rewards[:], episodes[:])
            try:
                advantages = [float(value) for value in found]
            except (TypeError, ValueError):
                advantages = []
            if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
                raise ConfigError(
                    f"it should return a finite number for each of the rewards {rewards!r:.200}, not {found!r:.200}"
                )
        return advantages


class UserLoss(_UserFunction):
    key, offered = "loss", ("logprobs", "proximal_logprobs", "sampler_logprobs", "advantages")

    def __call__(
        self, current: Tensor, proximal: Tensor, behaviour: Tensor, advantage: Tensor, lengths: list[int]
    ) -> Tensor:
        """The function gets one sample at a time, so that its result can't depend on the packing."""
        losses = []
        with self._as_config_error():
            columns = (each.split(lengths) for each in (current, proximal, behaviour, advantage))
            for length, *sample in zip(lengths, *columns, strict=True):
                loss = self._call(*(each.clone() for each in sample))  # the function may modify its inputs
                if not isinstance(loss, Tensor) or loss.shape != (length,):
                    found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
                    raise ConfigError(f"it should return a tensor with a loss for each of {length} tokens, not {found}")
                losses.append(loss)
            joined = torch.cat(losses)
            if not joined.requires_grad:
                raise ConfigError("its result has no gradient: it should be computed from logprobs, with torch")
            # Some errors appear only in the backward pass. This one stops at `current`, so it skips the model.
            torch.autograd.grad(joined.sum(), current, retain_graph=True)
        return joined
