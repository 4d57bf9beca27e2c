"""A checkpoint's tensors: the model as transformers saves it, the optimiser by parameter name, and the random state."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from realsys.errors import ConfigError
from realsys.training.trainer import Trainer

OPTIMIZER = "trainer/optimizer.safetensors"
RANDOM = "random_state"


def save_tensors(trainer: Trainer, tokenizer: Any, source: str, folder: Path) -> None:
    model = trainer.policy.master
    # transformers refuses to save some generation configs that it loads, so the model's own file is copied instead.
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    model.save_pretrained(folder)
    if (original := Path(source, "generation_config.json")).exists():
        shutil.copyfile(original, folder / original.name)
    tokenizer.save_pretrained(folder)
    state = trainer.optimizer.state
    tensors = {
        f"{name}/{key}": value.cpu()
        for name, parameter in model.named_parameters()
        for key, value in state.get(parameter, {}).items()
    }
    (folder / OPTIMIZER).parent.mkdir(exist_ok=True)
    save_file(tensors | {RANDOM: torch.get_rng_state()}, folder / OPTIMIZER)
    for path in folder.rglob("*.safetensors"):  # the library makes them private, whatever the umask
        shutil.copymode(folder / "config.json", path)


def load_optimizer(trainer: Trainer, folder: Path) -> None:
    try:
        tensors = load_file(folder / OPTIMIZER)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{folder / OPTIMIZER} can't be read: {error}") from None
    torch.set_rng_state(tensors.pop(RANDOM).clone())
    parameters = dict(trainer.policy.master.named_parameters())
    for label, value in tensors.items():
        name, _, key = label.rpartition("/")
        trainer.optimizer.state[parameters[name]][key] = value.to(trainer.policy.device, copy=True)
