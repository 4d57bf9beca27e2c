"""What realsys is timed against: transformers' `generate`, and a synchronous GRPO loop around it."""

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import with_generate
import workload_t
from device_checks.workload import DEVICE, DTYPE, NEW_TOKENS, SAMPLES

# Not cuDNN's, which plans anew for each length that it meets, and would slow this side down.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def load(folder: str) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)


def generate(model: transformers.PreTrainedModel, prompts: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
    with sdpa_kernel(_KERNELS):
        return with_generate.generate(model, prompts, SAMPLES, NEW_TOKENS)


class Loop:
    """As in realsys, passes are in the model's dtype, and AdamW steps float32 master weights."""

    def __init__(self, folder: str) -> None:
        self._model = load(folder)
        self._rounded = list(self._model.parameters())
        self._master = [each.detach().to(torch.float32, copy=True) for each in self._rounded]
        self._optimizer = torch.optim.AdamW(self._master, workload_t.LEARNING_RATE, weight_decay=0, fused=True)

    def step(self, prompts: list[list[int]]) -> None:
        ids, mask, sampled = generate(self._model, prompts)
        answers = ids[:, -NEW_TOKENS:]
        rewards = torch.tensor([workload_t.reward(group.tolist()) for group in answers.split(SAMPLES)], device=DEVICE)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        with sdpa_kernel(_KERNELS):
            logits = self._model(
                ids[:, :-1],
                attention_mask=mask[:, :-1],
                position_ids=(mask[:, :-1].cumsum(1) - 1).clamp(min=0),
                logits_to_keep=NEW_TOKENS,
                use_cache=False,
            ).logits
        ratio = (logits.float().log_softmax(-1).gather(2, answers[..., None])[..., 0] - sampled).exp()
        torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean().backward()
        for exact, rounded in zip(self._master, self._rounded, strict=True):
            exact.grad, rounded.grad = rounded.grad.float(), None
        torch.nn.utils.clip_grad_norm_(self._master, 1.0, foreach=True)
        self._optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(self._rounded, self._master)
