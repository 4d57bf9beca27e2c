"""Checks an adapter that `model` names, and makes `trainer.lora` agree with it."""

from pathlib import Path

from realsys.config import RunConfig
from realsys.config.training import LoraConfig
from realsys.errors import ConfigError
from realsys.models.adapter_folder import ADAPTER_CONFIG, merged_adapter, trained_adapter
from realsys.models.outline import meta_model
from realsys.runs.folder.integrity import check_model


def take_adapter(run: RunConfig, folder: str) -> list[str]:
    """`folder` is the model's. Changes `run.trainer.lora` in place, and returns what the user should be told."""
    lora = run.trainer.lora
    if not (adapter := trained_adapter(folder) or merged_adapter(folder)):
        if lora and Path(folder, "adapter", ADAPTER_CONFIG).exists():
            return [
                f"{run.model} has merged weights, which get a new adapter. To go on with its own, give its adapter/"
            ]
        return []
    base = Path(folder, "config.json").readlink().parent
    checkpoint = adapter.parent if adapter.name == "adapter" else adapter
    notes = [warning for each in (checkpoint, base) if (warning := check_model(each))]

    from realsys.models.lora import adapted_names  # late, since it imports torch
    from realsys.models.saved_adapter import adapter_settings, open_adapter

    model = meta_model(folder)
    open_adapter(model, adapter, own := adapter_settings(model, adapter))
    if not lora:
        return [*notes, f"{run.model} is an adapter. Without trainer.lora it is merged into its base model"]
    adapted = adapted_names(model, own.target_modules, freeze_vision=False)
    if run.trainer.freeze_vision and not adapted <= adapted_names(model, ["all-linear"], freeze_vision=True):
        raise ConfigError(f"{run.model} adapts the vision tower too, so set trainer.freeze_vision: false")
    if adapted_names(model, lora.target_modules, run.trainer.freeze_vision) == adapted:
        own.target_modules = lora.target_modules
    for key in ("rank", "alpha", "target_modules"):
        if _is_given(lora, key) and getattr(lora, key) != getattr(own, key):
            raise ConfigError(
                f"trainer.lora.{key} is {getattr(lora, key)}, and the adapter {run.model} has {getattr(own, key)}. "
                "Leave the key out to go on training that adapter. For a new adapter, give a merged model"
            )
        setattr(lora, key, getattr(own, key))
    return [*notes, f"{run.model} is an adapter, whose rank of {own.rank}, alpha and targets are kept"]


def _is_given(lora: LoraConfig, key: str) -> bool:
    """A config that realsys has written out has every key, so there a default counts as not given."""
    if lora.model_fields_set == LoraConfig.model_fields.keys():
        return bool(getattr(lora, key) != LoraConfig.model_fields[key].default)
    return key in lora.model_fields_set
