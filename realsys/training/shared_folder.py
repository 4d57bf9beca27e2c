"""What the ranks do together in the run folder as they start: check that they share it, and verify a checkpoint."""

import os
import socket
from pathlib import Path

from realsys.distributed import Follower, Leader, ProcessGroup
from realsys.errors import ConfigError
from realsys.manifest import Checksums, Manifest, Written, differences
from realsys.runs.folder.checkpoints import Checkpoints


def check_shared(run_dir: str, group: ProcessGroup) -> None:
    """Each rank makes a file, which rank 0 must see. A copy of the run folder on a host's own disk would not pass."""
    if group.size == 1:
        return
    token = group.all_gather(os.urandom(8).hex())[0]
    marks, fault = [Path(run_dir, f".rank_{rank}.{token}") for rank in range(group.size)], None
    try:
        marks[group.rank].touch()
    except OSError as error:
        fault = f"can't write to it ({error.strerror})"
    refusal = None
    for rank, (host, its_fault) in reversed(list(enumerate(group.gather([socket.gethostname(), fault])))):
        if its_fault or not marks[rank].exists():
            cause = its_fault or f"has another folder at that path than rank 0, on {socket.gethostname()}"
            refusal = (
                f"run_dir: every trainer rank writes its part of a checkpoint to {run_dir}, but rank {rank}, "
                f"on {host}, {cause}. It must be on storage that the hosts share"
            )
    refusal = group.all_gather(refusal)[0]
    if not fault:
        marks[group.rank].unlink()
    if refusal:
        raise ConfigError(refusal)


def recover(run_dir: str, group: ProcessGroup) -> Path | None:
    """The newest intact checkpoint. Each rank reads a share of its files to verify them.

    Rank 0 alone picks it, since hosts on a network file system may disagree about the newest.
    """
    verifier, leader, latest = _Verifier(group), Leader(group), None
    if group.rank:
        Follower(group, verifier).run()
    else:
        latest = Checkpoints(run_dir).recover(lambda path, files: leader.call(verifier.differences, str(path), files))
        leader.stop_followers()
    found = group.all_gather(str(latest or ""))[0]
    return Path(found) if found else None


class _Verifier:
    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._checksums = group, Checksums()

    def differences(self, folder: str, manifest: Manifest) -> dict[str, str]:
        files = {name: Written(*fields) for name, fields in manifest.items()}  # they arrive as lists
        own = sorted(files, key=lambda name: -files[name].size)[self._group.rank :: self._group.size]
        found = self._group.gather(differences(Path(folder), {name: files[name] for name in own}, self._checksums))
        return dict(sorted(fault for of_rank in found for fault in of_rank.items()))
