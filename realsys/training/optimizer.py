"""AdamW over a network's master weights, with its state by parameter name."""

import math

import torch
from torch import Tensor

from realsys import config
from realsys.training.network import Network


class Optimizer:
    def __init__(self, network: Network, lr: float, settings: config.TrainerConfig) -> None:
        self._network, self._lr, self._max_norm = network, lr, settings.max_grad_norm
        self._parameters = list(network.trained.values())
        self._adam = torch.optim.AdamW(
            self._parameters, lr, settings.adam_betas, settings.adam_eps, settings.weight_decay, fused=True
        )

    def zero_grad(self) -> None:
        self._adam.zero_grad(set_to_none=False)

    def update(self, lr_scale: float) -> float:
        """Returns the gradient's norm. One that is not finite changes nothing."""
        total = self._network.shards.settle(self._network.trained)
        if math.isfinite(norm := float(total)):
            # The fused kernel divides by this, as for a GradScaler, so clipping needs no pass of its own.
            scale = ((total + 1e-6) / self._max_norm).clamp(min=1)
            vars(self._adam).update(grad_scale=scale, found_inf=None)
            self._adam.param_groups[0]["lr"] = self._lr * lr_scale
            self._adam.step()
            self._network.refresh()
        return norm

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": self._network.shards.whole(name, value)
            for name, parameter in self._network.trained.items()
            for key, value in self._adam.state.get(parameter, {}).items()
        }

    def load(self, state: dict[str, Tensor]) -> None:
        for label, value in state.items():
            name, _, key = label.rpartition("/")
            if name in self._network.trained:  # an older checkpoint has state for a vision tower that is now frozen
                part = self._network.shards.part(name, value)
                self._adam.state[self._network.trained[name]][key] = part.to(self._network.device, copy=True)
