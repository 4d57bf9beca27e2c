"""One rank of the trainer, through the steps of some cases: FOLDER PORT RANK SIZE."""

import sys
import tempfile
from pathlib import Path

import torch

from realsys.distributed import SINGLE_PROCESS, init_process_groups
from realsys.models import saved_weights
from realsys.training.balance import assign_to_ranks
from realsys.training.checkpoint import add_merged, load_state, save_tensors
from realsys.training.metrics import batch_metrics
from realsys.training.saving import StepSaver
from realsys.weights.transports.process_group import reach_store
from support.sharded_checkpoints import use_run_folder
from support.tiny import make_tokenizer
from support.training import DEVICE, make_trainer, step
from support.versions import read_version, write_shard


def published(policy):
    """The weights that a server would put together from the ranks' shards."""
    with tempfile.TemporaryDirectory() as folder:
        shards = policy.process_group.all_gather(write_shard(policy.shard, Path(folder, "shard")))
        weights = read_version({"shards": shards}, policy.shard.layout.like)
        policy.process_group.all_gather(None)  # the others have read this rank's file
    return weights


def whole(network, name, shard):
    """A tensor that is sharded like the parameter `name`, from all ranks."""
    parts = [shard.detach().cpu()]
    if network.shards.all_rows(name) is not None:
        parts = [torch.tensor(each, dtype=shard.dtype) for each in network.process_group.all_gather(parts[0].tolist())]
    return torch.cat(parts)


def train(model, groups, settings, saved=None, save=None, process_group=SINGLE_PROCESS):
    """What two steps leave. The second has a gradient for every weight of an adapter or a critic."""
    torch.manual_seed(0)
    trainer = make_trainer(model, saved=saved, process_group=process_group, **settings)
    if saved:
        load_state(trainer, saved)
    owners = assign_to_ranks([len(group) ** 3 for group in groups], settings.get("minibatches", 1), process_group.size)
    numbers = [number for number, owner in enumerate(owners) if owner == process_group.rank]
    mine = [groups[number] for number in numbers]
    trained_tokens, pack = [], trainer.policy.micro_batches
    trainer.policy.micro_batches = lambda items, *args: (
        trained_tokens.extend(item.length for item in items) or pack(items, *args)
    )
    kl = []
    for _ in range(2):
        metrics = step(trainer, mine, 1.0, numbers) | batch_metrics(2, mine, process_group)
        kl.append(metrics.get("kl"))
        trainer.policy.score([4, 5, 6])
    gradients = {
        f"{type(network).__name__}/{name}": whole(network, name, each.grad)
        for network in filter(None, (trainer.policy, trainer.critic))
        for name, each in network.trained.items()
    }
    weights = published(trainer.policy)
    with trainer.policy.shards.outer_weights():
        computed = trainer.policy.model.get_output_embeddings().weight.detach().cpu().clone()
    if save:
        save_tensors(trainer, make_tokenizer(), str(model), save)
        if trainer.policy.adapter:
            add_merged(trainer.policy, save)
    own = [[number, [each.advantage for each in group]] for number, group in zip(numbers, mine, strict=True)]
    advantages = sorted(each for of_rank in process_group.all_gather(own) for each in of_rank)
    tokens = process_group.all_gather(sum(trained_tokens))
    leases = [{"source": "train", "row": number, "epoch": 0} for number in range(len(groups))]
    own_groups, header = dict(zip(numbers, mine, strict=True)), {"batch": {"groups": leases}, "resolved": {}}
    saved_steps = [StepSaver(leases, own_groups, room).gather(header, process_group) for room in (4000, 1 << 30)]
    return {
        "gradients": gradients,
        "weights": weights,
        "metrics": metrics,
        "kl": kl,
        "computed head": computed,
        # Without the advantages, which differ by rounding.
        "saved": [([line.rpartition(",")[0] for line in each.lines], each.batch) for each in saved_steps],
        "advantages": [value for _, values in advantages for value in values],
        "tokens": tokens,
        "device": DEVICE.type,
    }


if __name__ == "__main__":
    folder, (port, rank, size) = Path(sys.argv[1]), map(int, sys.argv[2:])
    process_group, _ = init_process_groups(
        reach_store("127.0.0.1", port, size, 60), rank, size, "127.0.0.1", DEVICE, 60
    )
    saved_weights.PIECE_BYTES = 1500  # so that a tensor is several pieces, and a piece may have rows of two ranks
    cases = torch.load(folder / "cases.pt", weights_only=False)
    results = {name: train(**case, process_group=process_group) for name, case in cases.items()}
    results["run folder"] = use_run_folder(folder / "task/task.yaml", cases["one micro-batch"]["groups"], process_group)
    if not rank:
        torch.save(results, folder / "results.pt")
    process_group.all_gather(None)
