"""Reads an adapter that peft, TRL or realsys has saved: the `trainer.lora` that it amounts to, and its weights."""

import copy
import math
import re
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError, safe_open

from realsys.config.training import LoraConfig
from realsys.errors import ConfigError
from realsys.models.adapter_folder import ADAPTER_WEIGHTS, read_adapter_config
from realsys.models.decoder import with_current_names
from realsys.models.lora import Adapter, adaptable, adapted_names
from realsys.models.lora_targets import rank_multiple, selected

# Variants of LoRA that compute something else than the base's output plus B @ A. Any `use_...` but rsLoRA is one too.
_VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config")
# The other initialisations, such as PiSSA's, change the base model's weights whenever peft loads the adapter.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+?)(\.base_layer)*\.lora_[AB]\.weight")


def adapter_settings(model: Any, folder: Path) -> LoraConfig:
    """The settings that give `model` the adapter in `folder`. Raises ConfigError if there are none."""
    config = read_adapter_config(folder)
    if config.get("peft_type") != "LORA":
        _refuse(folder, f"is of the type {config.get('peft_type')}")
    for key, value in config.items():
        if value and (key in _VARIANTS or (key.startswith("use_") and key != "use_rslora")):
            _refuse(folder, f"has {key}")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        _refuse(folder, f"was initialised by {start}, which changes the base model")
    names = _saved_names(model, folder)
    if others := [name for name in names if not _FACTOR.fullmatch(name)]:
        _refuse(folder, f"also holds {others[0]}")
    layers, parameters = _adapted(model, folder, config, {found[1] for x in names if (found := _FACTOR.fullmatch(x))})

    forms = set()
    for name in (*layers, *parameters):
        rank, alpha = (
            _setting(config, name, *keys) for keys in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
        )
        multiple = rank_multiple(name) if name in parameters else 1
        forms.add((rank / multiple, alpha * (math.sqrt(rank) if config.get("use_rslora") else 1) / multiple))
    if len(forms) != 1 or not (form := forms.pop())[0].is_integer():
        _refuse(folder, "has layers of different ranks or scales")
    return LoraConfig(rank=int(form[0]), alpha=form[1], target_modules=_shortest_targets(model, {*layers, *parameters}))


def open_adapter(model: Any, folder: Path, settings: LoraConfig | None = None, freeze_vision: bool = False) -> Adapter:
    """The adapter in `folder`, on the host, for `merge_rows`. It has a meta copy of `model`, which stays as it is."""
    settings = settings or adapter_settings(model, folder)
    with torch.device("meta"):
        outline = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    with torch.random.fork_rng([]):
        adapter = Adapter(outline, settings, freeze_vision)
    for weight in adapter.weights.values():
        torch.utils.swap_tensors(weight, torch.nn.Parameter(torch.zeros(weight.shape)))
    try:
        adapter.load(folder)
    except RuntimeError as error:
        cause = str(error).splitlines()[:2][-1].strip()
        raise ConfigError(f"model: the adapter in {folder} does not fit its base model: {cause}") from None
    return adapter


def _saved_names(model: Any, folder: Path) -> list[str]:
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            names = with_current_names(dict.fromkeys(file.keys()), model)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"model: {folder / ADAPTER_WEIGHTS} can't be read: {error}") from None
    return [name.removeprefix("base_model.model.") for name in names]


def _adapted(model: Any, folder: Path, config: dict[str, Any], paths: set[str]) -> tuple[list[str], list[str]]:
    """The linear layers, and the experts' and routers' parameters, that have factors under the module `paths`."""
    linear, parameters = adaptable(model, freeze_vision=False)
    if unknown := paths - linear.keys() - {name.rpartition(".")[0] for name in parameters}:
        _refuse(folder, f"adapts {min(unknown)}, which is no linear layer inside its base model")
    # The tensors' names don't say which of a module's parameters they adapt.
    lists = (config.get("target_parameters"), config.get("target_modules"))
    ends = [end.removesuffix(".weight") for each in lists if isinstance(each, list) for end in each]
    named = {name for found in selected([], parameters, ends).values() for name in found}
    layers = [name for name in linear if name in paths]
    chosen = [name for name in parameters if name in named and name.rpartition(".")[0] in paths]
    if unnamed := paths - {*layers, *(name.rpartition(".")[0] for name in chosen)}:
        _refuse(folder, f"adapts {min(unnamed)}, which its config does not name")
    return layers, chosen


def _setting(config: dict[str, Any], name: str, patterns: str, default: str) -> float:
    """A layer's rank or alpha. peft takes the first pattern that matches the end of its name."""
    matches = (x for pattern, x in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return float(next(matches, config.get(default, 8)))


def _shortest_targets(model: Any, adapted: set[str]) -> list[str]:
    """The briefest `target_modules` that select just these, with or without `freeze_vision`."""
    whole = sorted(name.removesuffix(".weight") for name in adapted)
    for targets in (["all-linear"], sorted({name.rpartition(".")[2] for name in whole})):
        if adapted_names(model, targets, freeze_vision=False) == adapted:
            return targets
    return whole


def _refuse(folder: Path, reason: str) -> NoReturn:
    raise ConfigError(
        f"model: the adapter in {folder} {reason}. realsys takes plain LoRA, with one rank and scale, on linear layers "
        "and experts. Merge this one with peft's merge_and_unload(), save that model, and give its folder"
    )
