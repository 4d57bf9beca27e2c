"""A model in the trainer: float32 master weights, and compute weights in the servers' dtype."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from realsys import config
from realsys.distributed import ProcessGroup
from realsys.errors import ConfigError
from realsys.models.adapter_folder import merged_adapter, trained_adapter
from realsys.models.attention import FastPath, hidden_states, use_fast_path
from realsys.models.cuda.transfer import upload
from realsys.models.decoder import is_multimodal, text_stack
from realsys.models.deferred import defer_weights
from realsys.models.dither import round_into
from realsys.models.elementwise import use_fused_kernels
from realsys.models.experts import use_grouped_experts
from realsys.models.head import use_float32_logits
from realsys.models.image_inputs import images_inserted
from realsys.models.loading import kept_in_float32, load_checkpoint, load_model
from realsys.models.lora import Adapter
from realsys.models.stored import StoredTensors, read_rows, stored_parts
from realsys.training.linear import Sums, sum_in_place
from realsys.training.logprobs import has_fused_softmax
from realsys.training.packing import MicroBatch, PackedRow, Trunk, masked
from realsys.training.routing import Routers
from realsys.training.sharding import Sharded, Unsharded
from realsys.training.trunks import TrunkLayout


class Network:
    """Most updates are too small for bfloat16, so updates and gradients accumulate in `master`. `model` computes.

    With LoRA, or without `settings` (a frozen model), the base weights never change, and `master` is `model`.
    """

    uses_head = True
    is_policy = False

    def __init__(
        self,
        folder: str,
        dtype: torch.dtype,
        device: torch.device,
        settings: config.TrainerConfig | None,
        process_group: ProcessGroup,
        saved: Path | None = None,
    ) -> None:
        """`saved` is a checkpoint, whose weights replace those in `folder`."""
        load = functools.partial(load_checkpoint, str(saved)) if saved else load_model
        self.dtype, self.device, self.process_group = dtype, device, process_group
        self.adapter: Adapter | None = None
        trains_all = bool(settings and not settings.lora)
        deferred = None
        if process_group.size > 1:  # FSDP casts to the compute dtype a layer at a time, so no device holds it all
            stored_dtype = torch.float32 if trains_all else dtype
            deferred = defer_weights(folder, str(saved or folder), stored_dtype, device)
            self.master = self.model = deferred.model if deferred else load(folder, stored_dtype, torch.device("cpu"))
        else:
            self.master = self.model = load(folder, dtype, device)
            if trains_all and dtype is not torch.float32:
                self.master = load(folder, torch.float32, device)
        self._choose_trained(settings)
        if self.adapter and (start := trained_adapter(folder)):
            self.adapter.load(start)
            if self.is_policy and settings and settings.kl_coef:
                self.adapter.keep_as_start()
        use_grouped_experts(self.model, device)
        self.routers = Routers(device)
        if settings and self.is_policy:
            self.routers.attach(self.model, settings.routing_replay)
        if device.type == "cuda" or process_group.size == 1:
            use_fused_kernels(self.model, device)
        if dtype is not torch.float32:
            use_float32_logits(self.model)
        path = use_fast_path(self.model)
        self.packs_prompts = isinstance(path, FastPath)
        self.is_hybrid = isinstance(path, FastPath) and bool(path.states)
        if device.type == "cuda" and self.packs_prompts and self.uses_head:  # the trial runs now, not in the first step
            has_fused_softmax(device, dtype, len(self.model.get_output_embeddings().weight))
        self.trained: dict[str, Tensor] = {}  # what the optimiser steps
        self._sums: Sums = {}
        self._master_and_compute: list[tuple[Tensor, Tensor]] = []
        self.rounded: set[str] = set()  # the trained parameters that are computed with in fewer bits than their masters
        self.shards = Unsharded()
        if process_group.size > 1:
            self.shards = Sharded(self.model, process_group, dtype, device, self._replicated())
            for name, read in deferred.take_readers().items() if deferred else ():
                read(self.shards.first_row(name), self.shards.local[name])
            self.trained = {name: each for name, each in self.shards.local.items() if each.grad is not None}
            self.rounded = self.shards.rounded & self.trained.keys()
        else:
            self._link_master_weights()
        if settings and settings.activation_checkpointing:
            _checkpoint_layers(self.model)

    def _choose_trained(self, settings: config.TrainerConfig | None) -> None:
        if settings is None:
            self.model.requires_grad_(False)
        elif not settings.freeze_vision and not is_multimodal(self.model):
            raise ConfigError("trainer.freeze_vision does not apply to a model that reads no images")
        elif settings.lora:
            self.adapter = Adapter(self.model, settings.lora, settings.freeze_vision)
        else:
            if is_multimodal(self.model) and settings.freeze_vision:
                self.model.requires_grad_(False)
                text_stack(self.model).requires_grad_(True)
            self.model.get_output_embeddings().requires_grad_(self.uses_head)
            self.model.get_input_embeddings().requires_grad_(True)  # last, since the two may be tied

    def _replicated(self) -> set[Tensor]:
        """FSDP casts all that it shards to one dtype. So adapters and float32 routers are not sharded."""
        if self.model.dtype is not self.dtype:
            names = kept_in_float32(self.model, self.dtype)
            return {each for name, each in self.model.named_parameters() if name in names}
        others = {each for each in self.model.parameters() if each.dtype is not self.dtype}
        return others | set(self.adapter.weights.values() if self.adapter else ())

    def _link_master_weights(self) -> None:
        for (name, master), compute in zip(self.master.named_parameters(), self.model.parameters(), strict=True):
            if compute.requires_grad:
                self.trained[name], master.grad = master, torch.zeros_like(master)
                self._sums[compute] = master.grad
                if compute is not master:
                    compute.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
                    self._master_and_compute.append((master, compute))
                    self.rounded |= {name} if compute.dtype is not master.dtype else set()
        self.refresh()
        sum_in_place(text_stack(self.model), self._sums)

    @torch.no_grad()
    def refresh(self) -> None:
        """Round the master weights to the compute weights."""
        for master, compute in self._master_and_compute:
            round_into(compute, master)

    @torch.no_grad()
    def round_as_masters(self, folder: str, names: Collection[str]) -> None:
        """For a frozen model: round these parameters from the files as `refresh` does. Loading rounds to the nearest.

        The two differ only where the files are not in bfloat16. Pickled weights and merged adapters stay as loaded.
        """
        if not names or merged_adapter(folder):
            return
        stored = StoredTensors(Path(folder))
        for name, parameter in self.model.named_parameters():
            parts = stored_parts(self.model, name, parameter, stored) if name in names else None
            if parts and any(stored.dtypes.get(part.name) != "BF16" for part in parts):
                rows = self.shards.local[name] if isinstance(self.shards, Sharded) else parameter
                first = self.shards.first_row(name)
                read_rows(stored, parts, first, master := torch.empty_like(rows, dtype=torch.float32))
                round_into(rows, master, first * rows.shape[1:].numel())

    def forward_trunk(self, trunk: Trunk, replays_routing: bool = True) -> None:
        """Fill the trunk's `outputs`. The passes that continue it must have the same weights and gradient mode."""
        self.routers.force(trunk if replays_routing else None)
        self._all_states(trunk)

    def backward_trunk(self, trunk: Trunk) -> None:
        self.routers.force(trunk)  # for the layers that activation checkpointing runs again
        trunk.outputs.backward()

    def _packed_states(self, batch: MicroBatch, rows: list[int]) -> Tensor:
        """The fast path: the hidden states at these rows of the batch's tree."""
        return self._all_states(batch).index_select(0, upload(rows, self.device, torch.long))

    def _all_states(self, batch: PackedRow) -> Tensor:
        images = [each for spans, *place in batch.image_parts for each in spans.rows(self.model, *place)]
        hidden = hidden_states(self.model, batch.ids, batch.positions, batch.layout, images)
        return batch.layout.joined("hidden", hidden) if isinstance(batch.layout, TrunkLayout) else hidden

    def _plain_passes(self, batch: MicroBatch, run: Callable[[dict[str, Any], Tensor], Tensor]) -> list[Tensor]:
        """The plain path. `run` gets a sample's model arguments, and the positions that predict a trained token."""
        results = []
        for item in batch.items:
            ids = item.inputs
            places = masked(list(range(len(item.sample.prompt_ids) - 1, len(ids))), item.sample)
            inputs = {"input_ids": upload([ids], self.device), "use_cache": False}
            with images_inserted(self.model, item.images, len(ids)):
                results.append(run(inputs, upload(places, self.device, torch.long)))
        return results


def _checkpoint_layers(model: Any) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise ConfigError(f"trainer.activation_checkpointing: {type(model).__name__} has no layers that allow it")
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def _move_gradient(master: Tensor, compute: Tensor) -> None:
    assert master.grad is not None
    if compute.grad is not None:  # None if the layer has accumulated it in place (see linear.py)
        master.grad += compute.grad
        compute.grad = None
