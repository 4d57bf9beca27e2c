"""PPO's critic: a second copy of the run's original model, under a head that gives each token a value."""

import torch
from torch import Tensor

from realsys import config
from realsys.training.network import Network
from realsys.training.packing import MicroBatch
from realsys.training.policy import Policy


class Critic(Network):
    uses_head = False

    def __init__(self, policy: Policy, settings: config.TrainerConfig) -> None:
        super().__init__(policy.source, policy.dtype, policy.device, settings, policy.process_group)
        width = self.master.get_output_embeddings().weight.shape[1]
        # The head starts at 0, so that the first advantages come from the rewards and not from noise.
        self._weight = torch.zeros(width, device=self.device, requires_grad=True)
        self._bias = torch.zeros(1, device=self.device, requires_grad=True)
        self.trained |= {"value_head.weight": self._weight, "value_head.bias": self._bias}

    def values(self, batch: MicroBatch) -> Tensor:
        """For each token with a loss, the value of the state in which it was sampled."""
        return self.shards.run(lambda: self._states(batch)).float() @ self._weight + self._bias

    def _states(self, batch: MicroBatch) -> Tensor:
        if self.packs_prompts:
            return self._packed_states(batch, batch.sources)
        body = self.model.base_model
        return torch.cat(self._plain_passes(batch, lambda inputs, places: body(**inputs)[0][0, places]))
