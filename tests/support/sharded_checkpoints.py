"""One rank's part in a run folder's life: checkpoints, a full disk, damage, and a folder that is not shared."""

import contextlib
import pickle
import resource
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from realsys import manifest
from realsys.config.file import load_config
from realsys.distributed import another_group
from realsys.errors import ConfigError
from realsys.protocol import RunFailed
from realsys.training.checkpoint import load_state
from realsys.training.checkpoint_writer import CheckpointFollower, CheckpointWriter
from realsys.training.shared_folder import check_shared, recover
from support.run_folders import zero_second_half
from support.training import make_trainer, step


@contextlib.contextmanager
def without_pickle():
    refuse = mock.Mock(side_effect=AssertionError("something was pickled"))
    with (
        mock.patch.multiple(pickle, dump=refuse, dumps=refuse, load=refuse, loads=refuse),
        mock.patch.multiple(torch, save=refuse, load=refuse),
        mock.patch.multiple(torch.distributed.distributed_c10d, _pickler=refuse, _unpickler=refuse),
    ):
        yield


@contextlib.contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def use_run_folder(config, groups, group):
    """Steps 1 and 2 are saved, step 3 fails on the last rank, and then that rank's file of step 2 is damaged."""
    run, is_last, found = load_config(config), group.rank == group.size - 1, {}
    job, folder = SimpleNamespace(run=run, model_folder=run.model, digests={}), Path(run.run_dir)
    trainer = make_trainer(run.model, process_group=group)
    rank = SimpleNamespace(trainer=trainer, checkpoint_group=another_group("127.0.0.1", 60))
    step(trainer, groups[group.rank :: group.size], 1.0, list(range(len(groups)))[group.rank :: group.size])
    writer = CheckpointFollower(job, rank, print) if group.rank else CheckpointWriter(job, rank, 0)
    hashed, checksum = [], manifest.Checksums.of

    def count(checksums, path):
        hashed.extend([path.name] * (path.suffix == ".safetensors"))
        return checksum(checksums, path)

    with without_pickle(), mock.patch.object(manifest.Checksums, "of", count):
        check_shared(run.run_dir, group)
        for number in (1, 2, 3):
            with full_disk() if is_last and number == 3 else contextlib.nullcontext():
                group.all_gather(None)
                saved = None if group.rank else writer.save({"step": number, "ledger": None, "recent": []})
                trainer.policy.score([4, 5, 6])  # FSDP's collectives go on beside the write
                if saved and (error := saved.exception(60)):
                    found["failure"] = [isinstance(error, RunFailed), str(error)]
                found[f"hashed by step {number}"] = group.all_gather(group.all_gather(None) and hashed[:])
        hashed.clear()
        found["recovered"] = [recover(run.run_dir, group).name]
        found["verified"] = group.all_gather(hashed[:])
        if is_last:
            zero_second_half(max(folder.glob("checkpoints/step_2/model-*")))
        group.all_gather(None)
        found["recovered"].append((latest := recover(run.run_dir, group)).name)
        load_state(trainer, latest)
    if not group.rank:
        writer.stop_followers()
    writer.close()
    (own_disk := folder.parent / f"disk_{group.rank}").mkdir()
    refusal = None
    try:
        check_shared(str(own_disk if is_last else folder), group)
    except ConfigError as error:
        refusal = str(error)
    return found | {"refusals": group.all_gather(refusal)}
