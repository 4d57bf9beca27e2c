"""Writes a safetensors file a few rows at a time. The library's own writer needs all tensors on the host at once."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from realsys.weights.serialization import header, in_order

_COPIED_AT_ONCE = 16 << 20  # bytes, from a GPU to the host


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
