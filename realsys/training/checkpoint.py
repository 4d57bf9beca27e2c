"""A checkpoint's tensors: the model as transformers or peft saves it, and the rest by parameter name."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from realsys.errors import ConfigError
from realsys.models import lora
from realsys.models.decoder import with_current_names, without_frozen_towers
from realsys.models.loading import load_model
from realsys.models.saving import copy_files, save_model
from realsys.models.tokenizer import end_tokens
from realsys.training.policy import Policy
from realsys.training.sharding import Sharded
from realsys.training.trainer import Trainer

OPTIMIZER = "trainer/optimizer.safetensors"
CRITIC = "trainer/critic.safetensors"
CRITIC_OPTIMIZER = "trainer/critic_optimizer.safetensors"
RANDOM = "random_state"


class Tensors(NamedTuple):
    files: dict[str, dict[str, Tensor]]
    model: dict[str, Tensor] | None  # the full weights, if the model is sharded


def gather_tensors(trainer: Trainer) -> Tensors:
    """Gather full tensors, so that any number of ranks can resume. All ranks call this; rank 0 gets the result."""
    files, shards, model = {OPTIMIZER: trainer.optimizer.state()}, trainer.policy.shards, None
    if (critic := trainer.critic) and trainer.critic_optimizer:
        files[CRITIC] = {name: critic.shards.full_tensor(name, each) for name, each in critic.trained.items()}
        files[CRITIC_OPTIMIZER] = trainer.critic_optimizer.state()
    if isinstance(shards, Sharded) and not trainer.policy.adapter:
        model = {name: shards.full_tensor(name, shard) for name, shard in shards.local.items()}
    return Tensors(files, model)


def save_tensors(
    trainer: Trainer,
    tokenizer: Any,
    name: str,
    folder: Path,
    random: Tensor | None = None,
    gathered: Tensors | None = None,
) -> None:
    """`name` is the base model's name, as the user gave it. `random` is torch's RNG state at the step's end."""
    policy, (files, weights) = trainer.policy, gathered or gather_tensors(trainer)
    source = Path(policy.source)
    if policy.adapter:
        policy.adapter.save(folder, name)
    elif weights:
        model = load_model(policy.source, torch.float32, torch.device("cpu"))
        for key, parameter in model.named_parameters():
            parameter.data = weights[key]
        save_model(model, source, folder)
    else:
        save_model(policy.master, source, folder)
    copy_files(source, folder, end_tokens(str(source), tokenizer, policy.model.generation_config))
    (folder / OPTIMIZER).parent.mkdir(exist_ok=True)
    files[OPTIMIZER][RANDOM] = torch.get_rng_state() if random is None else random
    for path, tensors in files.items():
        save_file(tensors, folder / path)
    _fix_permissions(folder)


def add_merged(policy: Policy, folder: Path) -> None:
    """Put a merged model at the top of a saved adapter's folder. It is float32: bfloat16 would lose small changes."""
    assert policy.adapter
    if (folder / lora.ADAPTER).exists():
        return
    (folder / lora.ADAPTER).mkdir()
    for name in lora.FILES:  # transformers would apply an adapter that lay beside the merged model a second time
        (folder / name).rename(folder / lora.ADAPTER / name)
    model = load_model(policy.source, torch.float32, torch.device("cpu"))
    policy.adapter.merge_into(dict(model.named_parameters()))
    save_model(model, Path(policy.source), folder)
    _fix_permissions(folder)


def load_state(trainer: Trainer, folder: Path) -> None:
    """Load all but the policy's weights. If the checkpoint has no critic, the run keeps its fresh one."""
    tensors = _read(folder / OPTIMIZER)
    torch.set_rng_state(tensors.pop(RANDOM).clone())
    trainer.optimizer.load(_migrated(tensors, trainer.policy.model))
    if trainer.critic and trainer.critic_optimizer and any((folder / x).exists() for x in (CRITIC, CRITIC_OPTIMIZER)):
        tensors = _migrated(_read(folder / CRITIC), trainer.critic.model)
        if (adapter := trainer.critic.adapter) and adapter.of_experts.isdisjoint(tensors):  # as in `Adapter.load`
            tensors |= {name: adapter.weights[name].detach().clone() for name in adapter.of_experts}
        if missing := trainer.critic.trained.keys() - tensors.keys():
            raise ConfigError(f"{folder / CRITIC} lacks {min(missing)}")
        for name, parameter in trainer.critic.trained.items():
            parameter.detach().copy_(trainer.critic.shards.local_shard(name, tensors[name]))
        trainer.critic.refresh()
        trainer.critic_optimizer.load(_migrated(_read(folder / CRITIC_OPTIMIZER), trainer.critic.model))


def _migrated(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    return without_frozen_towers(with_current_names(tensors, model), model)


def _fix_permissions(folder: Path) -> None:
    ordinary = next(folder.glob("*config.json"))
    for path in folder.rglob("*.safetensors"):  # safetensors writes files with mode 600, whatever the umask
        shutil.copymode(ordinary, path)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{path} can't be read: {error}") from None
