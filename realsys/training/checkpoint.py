"""A checkpoint's tensors: the model as transformers or peft saves it, and the rest by parameter name.

All ranks write and read at once, each its own part.
"""

import copy
import functools
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys.distributed import ProcessGroup
from realsys.errors import ConfigError
from realsys.models import lora
from realsys.models.adapter_folder import base_name
from realsys.models.decoder import with_current_names, without_frozen_towers
from realsys.models.dither import rounded
from realsys.models.loading import load_model
from realsys.models.saved_weights import Rows, SavedWeights, rows_of
from realsys.models.saving import copy_files, save_config
from realsys.models.stored import read_rows
from realsys.models.tokenizer import end_tokens
from realsys.training.network import Network
from realsys.training.optimizer import Optimizer
from realsys.training.policy import Policy
from realsys.training.sharded_state import SavedShards, StateShard, save_shards
from realsys.training.sharding import Sharded
from realsys.training.trainer import Trainer

FOLDER = "trainer"
OPTIMIZER, CRITIC, CRITIC_OPTIMIZER = "optimizer", "critic", "critic_optimizer"  # the stems of the files in FOLDER
MASTER_WEIGHTS = "master_weights"  # another stem, in a run that computes in bfloat16
RANDOM = "random_state"


def plan_weights(policy: Policy) -> SavedWeights:
    """The files of the whole model, or with LoRA of the merged one. No pass may be running in another thread."""
    model, source, ranks = policy.master, Path(policy.source), policy.process_group.size
    if not policy.adapter:
        dtypes = dict.fromkeys(policy.rounded, policy.dtype)
        return SavedWeights(model, source, ranks, policy.shards.rows_per_rank(), dtypes=dtypes)
    with torch.device("meta"):  # peft has renamed the live model's parameters
        plain = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    plain._weight_conversions = getattr(model, "_weight_conversions", None)
    return SavedWeights(plain, source, ranks)


def save_tensors(
    trainer: Trainer,
    tokenizer: Any,
    name: str,
    folder: Path,
    random: Tensor | None = None,
    weights: SavedWeights | None = None,
    group: ProcessGroup | None = None,
    with_state: bool = True,
) -> list[str]:
    """All ranks call this. Returns the large files that this rank has written. Without state, that is the model alone.

    `name` is the model's name, as the user gave it. `random` is torch's RNG state at the step's end.
    A thread beside the next step must bring the plan of the `weights`, and a `group` of its own.
    """
    policy, source, written = trainer.policy, Path(trainer.policy.source), []
    group = group or policy.process_group
    if not policy.adapter:  # first, since the other ranks would wait for one that had failed before it
        written = (weights or plan_weights(policy)).write(folder, functools.partial(_live_rows, policy), group)
    files = _state_files(trainer, torch.get_rng_state() if random is None else random) if with_state else {}
    written += [f"{FOLDER}/{save_shards(folder / FOLDER, stem, shards, group)}" for stem, shards in files.items()]
    if not group.rank:
        if policy.adapter:
            policy.adapter.save(folder, base_name(policy.source, name))
            weights_file, config_file = (folder / each for each in lora.FILES)
            shutil.copymode(config_file, weights_file)  # safetensors writes files with mode 600, whatever the umask
        else:
            save_config(source, folder, policy.dtype)
        copy_files(source, folder, end_tokens(str(source), tokenizer, policy.model.generation_config))
    return written


def _state_files(trainer: Trainer, random: Tensor) -> dict[str, dict[str, StateShard]]:
    files = {OPTIMIZER: _shards(trainer.policy, trainer.optimizer.state()) | {RANDOM: StateShard(random)}}
    if (policy := trainer.policy).rounded:
        files[MASTER_WEIGHTS] = _shards(
            policy, {name: x for name, x in policy.trained.items() if name in policy.rounded}
        )
    if trainer.critic and trainer.critic_optimizer:
        files[CRITIC] = _shards(trainer.critic, trainer.critic.trained)
        files[CRITIC_OPTIMIZER] = _shards(trainer.critic, trainer.critic_optimizer.state())
    return files


def add_merged(
    policy: Policy,
    folder: Path,
    weights: SavedWeights | None = None,
    group: ProcessGroup | None = None,
    adapter: lora.Adapter | None = None,
) -> list[str]:
    """Put a merged model at the top of a saved adapter's folder. All ranks call this, like `save_tensors`.

    Each rank reads its part of the original's files. The result is float32: bfloat16 would lose small changes.
    `adapter` has the folder's weights, if the policy's have moved on since.
    """
    adapter, plan, group = adapter or policy.adapter, weights or plan_weights(policy), group or policy.process_group
    assert adapter
    if group.all_gather((folder / lora.ADAPTER).exists())[0]:
        return []
    # For an original that can't be read in parts: one with pickled weights, for example.
    whole = functools.cache(lambda: load_model(policy.source, torch.float32, torch.device("cpu")).state_dict())

    def merged_rows(rows: Rows) -> Tensor:
        if parts := plan.parts[rows.name]:
            like = plan.like[rows.name]
            tensor = like.new_empty((rows.stop - rows.start, *like.shape[1:]), device="cpu")
            read_rows(plan.original, parts, rows.start, tensor)
        else:
            tensor = rows_of(whole(), rows).clone()
        adapter.merge_rows(rows.name, rows.start, tensor)
        return tensor

    written = plan.write(folder, merged_rows, group)
    if not group.rank:
        (folder / lora.ADAPTER).mkdir()
        for name in lora.FILES:  # transformers would apply an adapter that lay beside the merged model a second time
            (folder / name).rename(folder / lora.ADAPTER / name)
        save_config(Path(policy.source), folder, torch.float32)
    return written


def load_state(trainer: Trainer, folder: Path) -> None:
    """Load all but the model's own files. If the checkpoint has no critic, the run keeps its fresh one."""
    if (masters := SavedShards(folder / FOLDER, MASTER_WEIGHTS)).paths:
        shards = _shards(trainer.policy, trainer.policy.trained)
        with torch.no_grad():
            masters.load(
                {saved: shards[name] for name, saved in _migrated(masters.names, trainer.policy.model).items()}
            )
        trainer.policy.refresh()
    saved, random = SavedShards(folder / FOLDER, OPTIMIZER), torch.get_rng_state()
    saved.load({RANDOM: StateShard(random)})
    torch.set_rng_state(random)
    _load_optimizer(trainer.optimizer, trainer.policy, saved)
    if not (critic := trainer.critic) or not trainer.critic_optimizer or not any((folder / FOLDER).glob(f"{CRITIC}*")):
        return
    saved = SavedShards(folder / FOLDER, CRITIC)
    names, wanted = _migrated(saved.names, critic.model), _shards(critic, critic.trained)
    if critic.adapter and critic.adapter.of_experts.isdisjoint(names):  # as in `Adapter.load`
        wanted = {name: shard for name, shard in wanted.items() if name not in critic.adapter.of_experts}
    saved.load({names.get(name, name): shard for name, shard in wanted.items()})
    critic.refresh()
    if not (saved := SavedShards(folder / FOLDER, CRITIC_OPTIMIZER)).paths:
        raise ConfigError(f"{saved.name} is missing")
    _load_optimizer(trainer.critic_optimizer, critic, saved)


def _load_optimizer(optimizer: Optimizer, network: Network, saved: SavedShards) -> None:
    names = _migrated(saved.names - {RANDOM}, network.model)
    optimizer.allocate(names)
    saved.load({names.get(label, label): shard for label, shard in _shards(network, optimizer.state()).items()})


def _migrated(names: Collection[str], model: Any) -> dict[str, str]:
    """The saved names, by the names that they have now."""
    return without_frozen_towers(with_current_names({name: name for name in names}, model), model)


def _shards(network: Network, tensors: Mapping[str, Tensor]) -> dict[str, StateShard]:
    """`tensors` are named after parameters, like "model.norm.weight/exp_avg", and sharded as those are."""
    shards, found = network.shards, {}
    for label, tensor in tensors.items():
        name = label.partition("/")[0]
        found[label] = StateShard(tensor, shards.first_row(name), shards.all_rows(name) if tensor.ndim else None)
    return found


def _live_rows(policy: Policy, rows: Rows) -> Tensor:
    """The weights that sample and are evaluated, since loading the master weights in bfloat16 would give others.

    A sharded model's own parameters are swapped during a pass, so its shards are read instead.
    """
    if isinstance(policy.shards, Sharded) and rows.name in policy.shards.local:
        found = rows_of(policy.shards.local, rows, policy.shards.first_row(rows.name))
    else:
        owner, _, attribute = rows.name.rpartition(".")
        found = rows_of({rows.name: getattr(policy.master.get_submodule(owner), attribute)}, rows)
    return rounded(found, policy.dtype, rows.start * found.shape[1:].numel()) if rows.name in policy.rounded else found
