"""A LoRA adapter, which peft puts into a model's linear layers. The model's own weights are frozen."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from realsys.config.training import LoraConfig
from realsys.errors import ConfigError, needs, suggestion
from realsys.models.decoder import is_multimodal, text_stack, with_current_names

ADAPTER = "adapter"  # the adapter's subfolder, in a checkpoint that also has a merged model
WEIGHTS = "adapter_model.safetensors"
FILES = (WEIGHTS, "adapter_config.json")


class Adapter:
    """Changes `model` in place. The adapter is always float32, so it needs no master weights."""

    def __init__(self, model: Any, settings: LoraConfig, freeze_vision: bool) -> None:
        with needs("lora"):
            import peft

        layers = _targets(model, settings.target_modules, freeze_vision)
        self._config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=list(layers),
            fan_in_fan_out=all(isinstance(layer, Conv1D) for layer in layers.values()),
            task_type=None if is_multimodal(model) else "CAUSAL_LM",
        )
        self._base_weights = dict(model.named_parameters())  # by the names that they have without an adapter
        self._wrapped = peft.get_peft_model(model, self._config).eval()
        self._layers = {f"{name}.weight": model.get_submodule(name) for name in layers}
        self.weights: dict[str, Tensor] = {name: each for name, each in model.named_parameters() if each.requires_grad}
        for layer in self._layers.values():
            if type(layer.base_layer) is torch.nn.Linear and layer.base_layer.weight.dtype.itemsize == 2:
                layer.forward = functools.partial(_forward_in_16_bits, layer)

    def off(self) -> contextlib.AbstractContextManager[None]:
        return self._wrapped.disable_adapter()

    @torch.no_grad()
    def merge_into(self, weights: dict[str, Tensor]) -> None:
        """Add the adapter's changes to the weights of a model that has none."""
        for name, layer in self._layers.items():
            weights[name] += layer.get_delta_weight("default").to(weights[name].device)

    @torch.no_grad()
    def merged(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Load `weights` into the adapter, and return the base model's weights with the adapter merged in."""
        for name, tensor in weights.items():
            self.weights[name].copy_(tensor)
        merged = {
            name: each.clone() if name in self._layers else each.data for name, each in self._base_weights.items()
        }
        self.merge_into(merged)
        return merged

    def save(self, folder: Path, base: str) -> None:
        """`base` is the name by which peft and transformers will look for the model."""
        self._config.base_model_name_or_path = base
        # By default peft asks the hub whether the embeddings have been resized.
        # It also calls `state_dict`, which would make FSDP reshard during another thread's forward pass.
        state = {f"base_model.model.{name}": each.detach() for name, each in self.weights.items()}
        self._wrapped.save_pretrained(str(folder), save_embedding_layers=False, state_dict=state)
        (folder / "README.md").unlink(missing_ok=True)  # a blank model card, which reveals a local path

    def load(self, folder: Path) -> None:
        """Load the adapter from a checkpoint, whether or not that also has a merged model."""
        import peft

        folder = folder / ADAPTER if (folder / ADAPTER).is_dir() else folder
        try:
            tensors = load_file(folder / WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{folder / WEIGHTS} can't be read: {error}") from None
        tensors = with_current_names(tensors, self._wrapped.get_base_model())
        missing = peft.set_peft_model_state_dict(self._wrapped, tensors).missing_keys
        if lacking := self.weights.keys() & {name.removeprefix("base_model.model.") for name in missing}:
            raise ConfigError(f"{folder / WEIGHTS} lacks {min(lacking)}")


def _forward_in_16_bits(layer: Any, x: Tensor) -> Tensor:
    """Round the adapter's two small matrices to the model's dtype, as autocast would.

    peft converts the activations to float32 instead, and keeps that copy of each layer's input for the backward pass.
    """
    if layer.disable_adapters:
        return layer.base_layer(x)
    down, up = (part["default"].weight.to(x.dtype) for part in (layer.lora_A, layer.lora_B))
    rows = x.reshape(-1, x.shape[-1])
    out = layer.base_layer(rows).addmm_(rows @ down.T, up.T, alpha=layer.scaling["default"])
    return out.view(*x.shape[:-1], len(up))


def _targets(model: Any, wanted: list[str], freeze_vision: bool) -> dict[str, torch.nn.Module]:
    """The layers to adapt. Never the output head, which is often tied, and which the fast path reads directly."""
    allowed = set((text_stack(model) if freeze_vision else model).modules()) - {model.get_output_embeddings()}
    linear = {
        name: layer
        for name, layer in model.named_modules()
        if layer in allowed and isinstance(layer, torch.nn.Linear | Conv1D)
    }
    chosen: set[str] = set()
    for suffix in wanted:
        if not (found := {name for name in linear if suffix == "all-linear" or f".{name}".endswith(f".{suffix}")}):
            hint = suggestion(suffix, {name.rpartition(".")[2] for name in linear})
            raise ConfigError(f"trainer.lora.target_modules: {suffix!r} is no linear layer that can be adapted{hint}")
        chosen |= found
    return {name: layer for name, layer in linear.items() if name in chosen}
