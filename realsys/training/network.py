"""A model in the trainer: float32 master weights, and a copy in the dtype that the servers compute in."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from realsys import config
from realsys.distributed import ProcessGroup
from realsys.errors import ConfigError
from realsys.models.attention import hidden_states, use_fast_path
from realsys.models.cuda.transfer import upload
from realsys.models.elementwise import use_fewer_passes
from realsys.models.head import use_float32_logits
from realsys.models.loading import load_model
from realsys.models.lora import Adapter
from realsys.models.vision import is_vlm, text_stack
from realsys.training.images import prompt_embeddings
from realsys.training.linear import Sums, sum_in_place
from realsys.training.packing import MicroBatch, masked
from realsys.training.sharding import Sharded, Unsharded


class Network:
    """A step's changes are mostly smaller than bfloat16 can show, so they add up in `master`, and so do gradients.

    Under an adapter, and without `settings`, the model's own weights never change, and `master` is the model itself.
    """

    uses_head = True

    def __init__(
        self,
        folder: str,
        dtype: torch.dtype,
        device: torch.device,
        settings: config.TrainerConfig | None,
        process_group: ProcessGroup,
    ) -> None:
        self.dtype, self.device, self.process_group = dtype, device, process_group
        self.adapter: Adapter | None = None
        trains_all = bool(settings and not settings.lora)
        if process_group.size > 1:  # FSDP makes the rounded copy a layer at a time, and no device ever holds the whole
            self.master = self.model = load_model(folder, torch.float32 if trains_all else dtype, torch.device("cpu"))
        else:
            self.master = self.model = load_model(folder, dtype, device)
            if trains_all and dtype is not torch.float32:
                self.master = load_model(folder, torch.float32, device)
        self._choose_trained(settings)
        if device.type == "cuda" or process_group.size == 1:
            use_fewer_passes(self.model, device)
        if dtype is not torch.float32:
            use_float32_logits(self.model)
        self.packs_prompts = use_fast_path(self.model) is not None
        self.trained: dict[str, Tensor] = {}  # what the optimiser steps
        self._sums: Sums = {}
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self.shards = Unsharded()
        if process_group.size > 1:
            replicated = self.adapter.weights.values() if self.adapter else ()
            self.shards = Sharded(self.model, process_group, dtype, device, replicated)
            self.trained = {name: each for name, each in self.shards.local.items() if each.grad is not None}
        else:
            self._pair_up()
        if settings and settings.activation_checkpointing:
            _checkpoint_layers(self.model)

    def _choose_trained(self, settings: config.TrainerConfig | None) -> None:
        if settings is None:
            self.model.requires_grad_(False)
        elif not settings.freeze_vision and not is_vlm(self.model):
            raise ConfigError("trainer.freeze_vision does not apply to a model that reads no images")
        elif settings.lora:
            self.adapter = Adapter(self.model, settings.lora, settings.freeze_vision)
        else:
            if is_vlm(self.model) and settings.freeze_vision:
                self.model.requires_grad_(False)
                text_stack(self.model).requires_grad_(True)
            self.model.get_output_embeddings().requires_grad_(self.uses_head)
            self.model.get_input_embeddings().requires_grad_(True)  # it may be the same tensor

    def _pair_up(self) -> None:
        for (name, exact), rounded in zip(self.master.named_parameters(), self.model.parameters(), strict=True):
            if rounded.requires_grad:
                self.trained[name], exact.grad = exact, torch.zeros_like(exact)
                self._sums[rounded] = exact.grad
                if rounded is not exact:
                    rounded.register_post_accumulate_grad_hook(functools.partial(_move_gradient, exact))
                    self._pairs.append((exact, rounded))
        sum_in_place(text_stack(self.model), self._sums)

    @torch.no_grad()
    def refresh(self) -> None:
        for exact, rounded in self._pairs:
            rounded.copy_(exact)

    def _packed_states(self, batch: MicroBatch) -> Tensor:
        """The fast path: the hidden state that predicts each token with a loss."""
        given = {start: prompt_embeddings(self.model, ids, seen) for start, ids, seen in batch.image_spans}
        hidden = hidden_states(self.model, batch.ids, batch.positions, batch.layout, given)
        return hidden.index_select(0, upload(batch.sources, self.device, torch.long))

    def _plain_inputs(self, batch: MicroBatch) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """The plain path: for each sample, the model's arguments, and the places that predict a token with a loss."""
        for item in batch.items:
            prompt = item.sample.prompt_ids
            row = upload([prompt + item.sample.output_ids[:-1]], self.device)
            inputs = {"input_ids": row}
            if item.seen:  # given pixels, the model would take a sampled image token for one more place to fill
                answer = self.model.get_input_embeddings()(row[0, len(prompt) :])
                inputs = {"inputs_embeds": torch.cat([prompt_embeddings(self.model, prompt, item.seen), answer])[None]}
            places = masked(list(range(len(prompt) - 1, row.shape[1])), item.sample)
            yield {**inputs, "use_cache": False}, upload(places, self.device, torch.long)


def _checkpoint_layers(model: Any) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise ConfigError(f"trainer.activation_checkpointing: {type(model).__name__} has no layers that allow it")
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def _move_gradient(exact: Tensor, rounded: Tensor) -> None:
    assert exact.grad is not None
    if rounded.grad is not None:  # None where the layer has added it itself
        exact.grad += rounded.grad
        rounded.grad = None
