"""PPO's critic: a second copy of the run's original model, under a head that gives each token a value."""

import torch
from torch import Tensor

from realsys.runs import config
from realsys.training.network import Network
from realsys.training.packing import Pack
from realsys.training.policy import Policy


class Critic(Network):
    def __init__(self, policy: Policy, settings: config.Trainer) -> None:
        super().__init__(policy.source, policy.dtype, policy.device, settings)
        unused = self.master.get_output_embeddings().weight
        if unused is not self.master.get_input_embeddings().weight:
            self.trained = {name: each for name, each in self.trained.items() if each is not unused}
            unused.grad = None
            self._sums.pop(self.model.get_output_embeddings().weight, None)
        # From 0, so that the first advantages come from the rewards and not from noise.
        self._weight = torch.zeros(unused.shape[1], device=self.device, requires_grad=True)
        self._bias = torch.zeros(1, device=self.device, requires_grad=True)
        self.trained |= {"value_head.weight": self._weight, "value_head.bias": self._bias}

    def values(self, batch: Pack) -> Tensor:
        """For each token with a loss, the value of the state in which it was sampled."""
        if self.packs_prompts:
            hidden = self._packed_states(batch)
        else:
            body = self.model.base_model
            hidden = torch.cat([body(**inputs)[0][0, places] for inputs, places in self._plain_inputs(batch)])
        return hidden.float() @ self._weight + self._bias
