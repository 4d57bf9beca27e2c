"""A LoRA adapter, which peft puts into a model's linear layers and experts. The model's own weights are frozen."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from realsys.config.training import LoraConfig
from realsys.errors import ConfigError, needs, suggestion
from realsys.models.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from realsys.models.decoder import is_multimodal, text_stack, with_current_names
from realsys.models.dither import rounded
from realsys.models.experts import is_experts, lora_factors
from realsys.models.lora_targets import rank_multiple, selected

ADAPTER = "adapter"  # the adapter's subfolder, in a checkpoint that also has a merged model
FILES = (ADAPTER_WEIGHTS, ADAPTER_CONFIG)
# peft refuses to adapt `out_proj` in these families, since Mamba's kernels read its weight and never call the layer.
_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class Adapter:
    """Changes `model` in place. The adapter is always float32, so it needs no master weights."""

    def __init__(self, model: Any, settings: LoraConfig, freeze_vision: bool) -> None:
        with needs("lora"):
            import peft

        layers, parameters = checked_targets(model, settings.target_modules, freeze_vision)
        multiples = {re.escape(name): rank_multiple(name) for name in parameters if rank_multiple(name) > 1}
        self._config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=list(layers),
            target_parameters=parameters or None,
            rank_pattern={pattern: multiple * settings.rank for pattern, multiple in multiples.items()},
            alpha_pattern={pattern: multiple * settings.alpha for pattern, multiple in multiples.items()},
            fan_in_fan_out=bool(layers) and all(isinstance(layer, Conv1D) for layer in layers.values()),
            task_type=None if is_multimodal(model) else "CAUSAL_LM",
        )
        self._base_weights = dict(model.named_parameters())  # by the names that they have without an adapter
        self._wrapped = peft.get_peft_model(model, self._config).eval()
        if any(map(is_experts, model.modules())):
            # peft shortens a long list to ends such as `up_proj`, which it would take for experts when it loads them.
            self._config.target_modules = set(layers)
        self._layers = {f"{name}.weight": model.get_submodule(name) for name in layers}
        self._parameters = {name: _wrapper_of(model, name) for name in parameters}
        self.weights: dict[str, Tensor] = {name: each for name, each in model.named_parameters() if each.requires_grad}
        stacked = {each for wrapper in self._parameters.values() for each in wrapper.parameters()}
        self.of_experts = {name for name, each in self.weights.items() if each in stacked}  # and of their routers
        # Another thread may merge while `as_at_the_start` has put other factors into the layers.
        self._factors = {
            name: (each.lora_A["default"].weight, each.lora_B["default"].weight)
            for name, each in (self._layers | self._parameters).items()
        }
        self._start: list[tuple[Any, Tensor]] = []  # each factor's layer, and the weight that it had
        for layer in self._layers.values():
            if type(layer.base_layer) is torch.nn.Linear and layer.base_layer.weight.dtype.itemsize == 2:
                layer.forward = functools.partial(_forward_in_16_bits, layer)

    def keep_as_start(self) -> None:
        """Keep a copy of the present weights for `as_at_the_start`."""
        adapted = (self._layers | self._parameters).values()
        parts = [part["default"] for each in adapted for part in (each.lora_A, each.lora_B)]
        self._start = [(part, torch.nn.Parameter(part.weight.detach().clone(), requires_grad=False)) for part in parts]

    @contextlib.contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """The model before any training: with the weights that were kept, or else with the adapter off."""
        live = [(part, part.weight) for part, _ in self._start]
        try:
            for part, weight in self._start:
                part.weight = weight
            with contextlib.nullcontext() if self._start else self._wrapped.disable_adapter():
                yield
        finally:
            for part, weight in live:
                part.weight = weight

    @torch.no_grad()
    def merge_rows(self, name: str, first: int, rows: Tensor) -> None:
        """Add the adapter's change to `rows`, which are those of the base model's tensor `name` from `first` on."""
        if layer := self._layers.get(name):
            down, up = self._factors[name]
            scale, is_transposed = layer.scaling["default"], layer.fan_in_fan_out
        elif wrapper := self._parameters.get(name):  # peft's own change would be rounded to the model's dtype
            down, up, scale = lora_factors(wrapper, torch.float32, self._factors[name])
            is_transposed = getattr(wrapper.get_base_layer(), "is_transposed", False)
        else:
            return
        left, right = (down.mT, up.mT) if is_transposed else (up, down)
        if rows.ndim == 3:  # each row is an expert, with factors of its own
            left, right = left[first : first + len(rows)], right[first : first + len(rows)]
        else:
            left, right = left.flatten(0, -2)[first : first + len(rows)], right.flatten(0, -2)
        merged = rows + left.to(rows.device) @ right.to(rows.device) * scale  # in float32, whatever the rows' dtype
        rows.copy_(rounded(merged, rows.dtype, first * rows.shape[1:].numel()))

    @torch.no_grad()
    def merged(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Load `weights` into the adapter, and return the base model's weights with the adapter merged in."""
        for name, tensor in weights.items():
            self.weights[name].copy_(tensor)
        changed = self._layers | self._parameters
        merged = {name: each.clone() if name in changed else each.data for name, each in self._base_weights.items()}
        for name in changed:
            self.merge_rows(name, 0, merged[name])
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
            tensors = load_file(folder / ADAPTER_WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{folder / ADAPTER_WEIGHTS} can't be read: {error}") from None
        tensors = with_current_names(tensors, self._wrapped.get_base_model())
        missing = peft.set_peft_model_state_dict(self._wrapped, tensors).missing_keys
        lacking = self.weights.keys() & {name.removeprefix("base_model.model.") for name in missing}
        if self._parameters and not peft.PeftConfig.from_pretrained(str(folder)).target_parameters:
            # The first release adapted no experts. Their new adapters start at 0, so the model is still the saved one.
            lacking -= self.of_experts
            logging.getLogger("realsys").warning("%s has no adapters for the experts, so those start from 0", folder)
        if lacking:
            raise ConfigError(f"{folder / ADAPTER_WEIGHTS} lacks {min(lacking)}")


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


def _wrapper_of(model: Any, parameter: str) -> Any:
    """peft wraps a module once for each of its adapted parameters."""
    path, _, name = parameter.rpartition(".")
    return next(each for each in model.get_submodule(path).modules() if getattr(each, "parameter_name", "") == name)


def adaptable_parameters(model: Any) -> dict[str, Tensor]:
    """The experts' projections, and the weights of routers that are named `gate`, which are those that peft adapts."""
    found: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        own = dict(module.named_parameters(path, recurse=False))
        if is_experts(module):
            found |= {name: each for name, each in own.items() if name.endswith("_proj") and each.ndim == 3}
        elif path.endswith(".gate") and f"{path}.weight" in own and not isinstance(module, torch.nn.Linear):
            siblings = model.get_submodule(path.removesuffix(".gate")).children()
            if module.weight.ndim == 2 and any(map(is_experts, siblings)):
                found[f"{path}.weight"] = module.weight
    return found


def adaptable(model: Any, freeze_vision: bool) -> tuple[dict[str, torch.nn.Module], list[str]]:
    """The adaptable layers and parameters. Never the output head, which is often tied, and is read directly."""
    allowed = set((text_stack(model) if freeze_vision else model).modules()) - {model.get_output_embeddings()}
    refused = (".out_proj",) if model.config.model_type in _MAMBA else ()
    linear = {
        name: layer
        for name, layer in model.named_modules()
        if layer in allowed and isinstance(layer, torch.nn.Linear | Conv1D) and not name.endswith(refused)
    }
    parameters = [
        name for name in adaptable_parameters(model) if model.get_submodule(name.rpartition(".")[0]) in allowed
    ]
    return linear, parameters


def adapted_names(model: Any, wanted: list[str], freeze_vision: bool) -> set[str]:
    return {name for found in selected(*adaptable(model, freeze_vision), wanted).values() for name in found}


def checked_targets(model: Any, wanted: list[str], freeze_vision: bool) -> tuple[dict[str, torch.nn.Module], list[str]]:
    linear, parameters = adaptable(model, freeze_vision)
    chosen: set[str] = set()
    for end, found in selected(linear, parameters, wanted).items():
        if not found:
            hint = suggestion(end, {name.removesuffix(".weight").rpartition(".")[2] for name in (*linear, *parameters)})
            raise ConfigError(f"trainer.lora.target_modules: {end!r} is no linear layer that can be adapted{hint}")
        chosen.update(found)
    return {name: linear[name] for name in linear if name in chosen}, [name for name in parameters if name in chosen]
