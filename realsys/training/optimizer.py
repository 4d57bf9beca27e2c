"""AdamW over a network's master weights, with its state by parameter name."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from realsys import config
from realsys.errors import ConfigError
from realsys.training.network import Network


class Optimizer:
    """Uses torch's functional AdamW, which unlike the class takes the `grad_scale` that clips the gradient."""

    def __init__(self, network: Network, lr: float, settings: config.TrainerConfig) -> None:
        self._network, self._lr, self._settings = network, lr, settings
        self._state: dict[str, dict[str, Tensor]] = {}  # made at a parameter's first update

    def zero_grad(self) -> None:
        """In place, since the backward passes accumulate into these very tensors."""
        if gradients := self._gradients():
            torch._foreach_zero_(list(gradients.values()))

    @torch.no_grad()
    def update(self, lr_scale: float) -> float:
        """Returns the gradient's norm. If that is not finite, the update is skipped."""
        settings, trained = self._settings, self._network.trained
        total = self._network.shards.reduce_gradients(trained)
        if not math.isfinite(norm := float(total)):
            return norm
        gradients = self._gradients()
        states = [self._state_of(name) for name in gradients]
        adamw(
            params=[trained[name] for name in gradients],
            grads=list(gradients.values()),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            # The fused kernel divides the gradients by this, so clipping needs no pass of its own.
            grad_scale=((total + 1e-6) / settings.max_grad_norm).clamp(min=1),
            amsgrad=False,
            beta1=settings.adam_betas[0],
            beta2=settings.adam_betas[1],
            lr=self._lr * lr_scale,
            weight_decay=settings.weight_decay,
            eps=settings.adam_eps,
            maximize=False,
        )
        self._network.refresh()
        return norm

    def state(self) -> dict[str, Tensor]:
        """This rank's live tensors, named like "model.norm.weight/exp_avg"."""
        return {f"{name}/{key}": value for name, state in self._state.items() for key, value in state.items()}

    def allocate(self, labels: Iterable[str]) -> None:
        """Make the tensors of `state` that have these names, for a checkpoint to fill."""
        for name in (label.rpartition("/")[0] for label in labels):
            if name not in self._network.trained:
                raise ConfigError(f"the checkpoint has optimiser state for {name}, which this run does not train")
            self._state_of(name)

    def _gradients(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self._network.trained.items() if each.grad is not None}

    def _state_of(self, name: str) -> dict[str, Tensor]:
        if name not in self._state:
            parameter = self._network.trained[name]
            self._state[name] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return self._state[name]
