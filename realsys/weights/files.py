"""The file transport: a version is one safetensors file, which appears by rename."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from realsys.weights.version import Version, WeightsRefused

# The trainer runs up to two steps ahead of the version that a server which has just joined is told to load.
KEPT_VERSIONS = 3


def next_rollback(folder: str) -> int:
    """A count that no trainer before this one has published under."""
    return max((int(path.name.partition("-")[0]) for path in Path(folder).glob("*.safetensors")), default=-1) + 1


def publish(weights: Mapping[str, Tensor], folder: str, rollback: int, number: int) -> tuple[str, dict[str, int]]:
    """Write a version, and return its path and checksums."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    path, draft = Path(folder, f"{rollback:06}-{number:012}.safetensors"), Path(folder, "draft")
    for old in sorted(Path(folder).glob("*.safetensors"))[: 1 - KEPT_VERSIONS]:
        old.unlink()
    save_file(tensors, draft)
    os.replace(draft, path)
    return str(path), {name: _checksum(tensor) for name, tensor in tensors.items()}


def receive(version: Version, current: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The version's tensors, if each is there, fits its place in `current`, and has the trainer's checksum."""
    refusal = f"version {version['number']} is refused"
    try:
        # Copies, so that what has been checked can't change with the file.
        tensors = {name: tensor.clone() for name, tensor in load_file(version["path"]).items()}
    except (OSError, SafetensorError) as error:
        raise WeightsRefused(f"{refusal}: {version['path']} can't be read ({error})") from None
    if odd := sorted(current.keys() ^ tensors.keys()):
        raise WeightsRefused(f"{refusal}: it {'lacks' if odd[0] in current else 'has the unknown tensor'} {odd[0]}")
    for name, tensor in tensors.items():
        if (tensor.shape, tensor.dtype) != (current[name].shape, current[name].dtype):
            found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (tensor, current[name]))
            raise WeightsRefused(f"{refusal}: its {name} is {found}, not {wanted}")
        if _checksum(tensor) != version["checksums"].get(name):
            raise WeightsRefused(f"{refusal}: its {name} does not have the trainer's checksum")
    return tensors


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)
