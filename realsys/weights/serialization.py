"""Tensors as bytes: a safetensors header, and then the tensors. Equal weights give equal bytes."""

import json
from collections.abc import Mapping
from typing import BinaryIO

import torch
from torch import Tensor

from realsys.models.cpu.weight_memory import empty_weight
from realsys.models.tensor_file import header, in_order
from realsys.protocol import WeightsRefused

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

Weights = Mapping[str, Tensor]


def device_of(weights: Weights) -> torch.device:
    return next(iter(weights.values())).device


def flat_size(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def views(flat: Tensor, like: Weights) -> dict[str, Tensor]:
    """Views of the uint8 buffer `flat`, with the shapes and dtypes of `like`, in the same order as in a file."""
    tensors, end = {}, 0
    for name, tensor in in_order(like):
        start, end = end, end + tensor.nbytes
        tensors[name] = flat[start:end].view(tensor.dtype).view(tensor.shape)
    return tensors


def empty_on_host(like: Weights) -> dict[str, Tensor]:
    return {name: empty_weight(tensor.shape, tensor.dtype) for name, tensor in like.items()}


def read_header(file: BinaryIO) -> bytes:
    length = file.read(8)
    return length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))


def check_header(found: bytes, weights: Weights) -> None:
    """Refuse a version unless its header has exactly the names, shapes and dtypes of `weights`."""
    if found == (wanted := header(weights)):
        return
    try:
        theirs, ours = (
            {name: f"{entry['dtype']}{entry['shape']}" for name, entry in json.loads(each[8:]).items()}
            for each in (found, wanted)
        )
    except (ValueError, AttributeError, KeyError, TypeError):
        raise WeightsRefused("its header is damaged") from None
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        raise WeightsRefused(f"it {'lacks' if unmatched[0] in ours else 'has the unknown tensor'} {unmatched[0]}")
    mismatches = (f"its {name} is {theirs[name]}, not {ours[name]}" for name in ours if theirs[name] != ours[name])
    raise WeightsRefused(next(mismatches, "its header is damaged"))
