"""Writes a safetensors file a few rows at a time. The library's own writer needs all tensors on the host at once."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_COPIED_AT_ONCE = 16 << 20  # bytes, from a GPU to the host
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.bool: "BOOL"},
}


def header(weights: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in in_order(weights):
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def in_order(weights: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    # Widest dtype first, so that every tensor is aligned.
    return sorted(weights.items(), key=lambda item: (-item[1].itemsize, item[0]))


class TensorFile:
    """`like` has the tensors' shapes and dtypes. Their rows may be written in any order."""

    def __init__(self, path: Path, like: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        head, ordered = header(like, {"format": "pt", **(metadata or {})}), dict(in_order(like))
        starts = itertools.accumulate((each.nbytes for each in ordered.values()), initial=len(head))
        self._path, self._like, self._starts = path, like, dict(zip(ordered, starts, strict=False))
        path.write_bytes(head)

    def write(self, name: str, rows: Tensor, first_row: int = 0) -> None:
        like = self._like[name]
        assert rows.dtype == like.dtype and rows.shape[1:] == like.shape[1:], name
        if not rows.numel():
            return
        with open(self._path, "r+b") as file:
            file.seek(self._starts[name] + first_row * like.shape[1:].numel() * like.itemsize)
            for block in rows.detach().contiguous().view(-1).view(torch.uint8).split(_COPIED_AT_ONCE):
                file.write(block.cpu().numpy().data)


def numbered_file(stem: str, index: int, count: int) -> str:
    """The name of one of `count` files, as transformers numbers them."""
    return f"{stem}.safetensors" if count == 1 else f"{stem}-{index + 1:05}-of-{count:05}.safetensors"
