"""Checks an adapter that is given as a model, and makes `trainer.lora` agree with it."""

from pathlib import Path

from realsys.config import RunConfig
from realsys.config.training import LoraConfig
from realsys.errors import ConfigError
from realsys.models.adapter_folder import ADAPTER_CONFIG, checkpoint_of, merged_adapter, trained_adapter
from realsys.models.outline import meta_model
from realsys.models.score_head import has_score_head
from realsys.runs.folder.integrity import check_model


def check_weights(folder: str) -> list[str]:
    """Refuse a damaged checkpoint, or an adapter that can't be used. Returns warnings. `folder` is `find_model`'s."""
    parts = [Path(folder)]
    if adapter := trained_adapter(folder) or merged_adapter(folder):
        base = Path(folder, "config.json").readlink().parent
        parts = [base, checkpoint_of(adapter)]
    warnings = [warning for each in parts if (warning := check_model(each))]
    if adapter:
        if has_score_head(folder):
            raise ConfigError(f"model: {adapter} adapts a model with a score head. Give a merged model")
        from realsys.models.saved_adapter import open_adapter  # late, since it imports torch

        open_adapter(meta_model(folder), adapter)
    return warnings


def take_adapter(run: RunConfig, folder: str) -> list[str]:
    """Give `run.trainer.lora` the settings of the adapter that it goes on with. Returns what the user should know."""
    if merged_adapter(folder):
        return [f"{run.model} is an adapter. Without trainer.lora it is merged into its base model"]
    if not (lora := run.trainer.lora):
        return []
    if not (adapter := trained_adapter(folder)):
        note = f"{run.model} has merged weights, which get a new adapter. To go on with its own, give its adapter/"
        return [note] if Path(folder, "adapter", ADAPTER_CONFIG).exists() else []

    from realsys.models.lora import adapted_names
    from realsys.models.saved_adapter import adapter_settings

    own = adapter_settings(model := meta_model(folder), adapter)
    adapted = adapted_names(model, own.target_modules, freeze_vision=False)
    if run.trainer.freeze_vision and not adapted <= adapted_names(model, ["all-linear"], freeze_vision=True):
        raise ConfigError(f"{run.model} adapts the vision tower too, so set trainer.freeze_vision: false")
    if adapted_names(model, lora.target_modules, run.trainer.freeze_vision) == adapted:
        own.target_modules = lora.target_modules
    for key in _given_keys(lora):
        if key != "merge" and getattr(lora, key) != getattr(own, key):
            raise ConfigError(
                f"trainer.lora.{key} is {getattr(lora, key)}, and the adapter {run.model} has {getattr(own, key)}. "
                "Leave the key out to go on training that adapter. For a new adapter, give a merged model"
            )
    run.trainer.lora = own.model_copy(update={"merge": lora.merge})
    return [f"{run.model} is an adapter, whose rank of {own.rank}, alpha and targets are kept"]


def _given_keys(lora: LoraConfig) -> list[str]:
    """A config that realsys has written out has every key, so there a default counts as not given."""
    is_written_out = lora.model_fields_set == LoraConfig.model_fields.keys()
    return list(lora.model_dump(exclude_unset=True, exclude_defaults=is_written_out))
