"""The tensors in a model's safetensors files, and which part of which parameter each one is.

transformers renames, stacks and transposes many tensors as it loads them: each expert's matrices become rows of one
parameter, for example. With this map a trainer rank reads only its own rows.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from realsys.models.source import weight_files

_QUANTIZED_PARTS = ("_scale_inv", "_blocks", "_scales")  # FP8 and MXFP4 add these to a weight's name
_READ_AT_ONCE = 1 << 24  # elements. The pages of a file count as the process's memory while it is open


class StoredTensors:
    """Empty if the folder has only pickled weights."""

    def __init__(self, folder: Path) -> None:
        files = weight_files(folder)
        if (index := folder / "model.safetensors.index.json").exists() and not (folder / "model.safetensors").exists():
            files = [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
        self._paths: dict[str, Path] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors names them, such as "BF16"
        stored: dict[str, list[int]] = {}
        for path in (path for path in files if path.suffix == ".safetensors"):
            with safe_open(path, "pt") as file:
                names = file.keys()
                self._paths |= dict.fromkeys(names, path)
                stored |= {name: file.get_slice(name).get_shape() for name in names}
                self.dtypes |= {name: file.get_slice(name).get_dtype() for name in names}
        quantization = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
        self._block = quantization.get("weight_block_size")
        self.shapes: dict[str, list[int]] = {}  # as they are once dequantised
        for name, shape in stored.items():
            if quantization and name.endswith("_blocks"):  # [experts, outputs, blocks, bytes], of two inputs a byte
                self.shapes[name.removesuffix("_blocks")] = [shape[0], 2 * shape[2] * shape[3], shape[1]]
            elif not (quantization and name.endswith(_QUANTIZED_PARTS)):
                self.shapes[name] = shape

    def is_quantized(self, name: str) -> bool:
        return any(name + part in self._paths for part in _QUANTIZED_PARTS)

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        """A tensor, or a `part` of it. FP8 and MXFP4 are dequantised."""
        if name not in self._paths:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            experts = (self._read(name + suffix)[part[:1]] for suffix in ("_blocks", "_scales"))
            return convert_moe_packed_tensors(*experts)[(slice(None), *part[1:])]
        tensor = self._read(name)[part]
        if f"{name}_scale_inv" not in self._paths:
            return tensor
        scales = self._read(f"{name}_scale_inv").float()
        if self._block:  # of the last two dimensions
            for dim, (size, block) in enumerate(zip(self.shapes[name], [1, *self._block][-tensor.ndim :], strict=True)):
                indices = torch.arange(size)[part[dim] if dim < len(part) else slice(None)]
                scales = scales.index_select(dim, indices // block)
        return tensor.float() * scales

    def _read(self, name: str) -> Tensor:
        """The tensor is mapped, so only the pages that are used are read."""
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)


class StoredPart(NamedTuple):
    """A stored tensor's place in a parameter: the arguments of `as_strided` that view the parameter as that tensor."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def stored_parts(model: Any, name: str, tensor: Tensor, stored: StoredTensors) -> list[StoredPart] | None:
    """The stored tensors that make up the model's parameter or buffer `name`.

    None if the files lack them, or if transformers does more to them than rename, stack and transpose.
    """
    whole = torch.empty(tensor.shape, device="meta")
    # Files may also have the model's own names. GPT-2 and others were saved without the base model's prefix.
    unprefixed = name.removeprefix(f"{model.base_model_prefix}.")
    for parts in (saved_parts(model, name, tensor.shape), [_part(name, whole)], [_part(unprefixed, whole)]):
        if parts and all(stored.shapes.get(part.name) == list(part.shape) for part in parts):
            return parts
    return None


def saved_parts(model: Any, name: str, shape: torch.Size) -> list[StoredPart]:
    """The tensors as which transformers would save the parameter or buffer `name`, if all of them are views of it."""
    whole = torch.empty(shape, device="meta")
    try:
        with _WithoutCopies():  # so that undoing transformers' conversion gives views of the parameter
            views = revert_weight_conversion(model, {name: whole})
    except Exception:  # a conversion that needs several parameters at once fails in a way of its own
        return []
    are_views = all(view is whole or view._base is whole for view in views.values())
    covers_it = sum(view.numel() for view in views.values()) == whole.numel()
    return [_part(key, view) for key, view in views.items()] if are_views and covers_it else []


def _part(name: str, view: Tensor) -> StoredPart:
    return StoredPart(name, tuple(view.shape), view.stride(), int(view.storage_offset()))


@torch.no_grad()
def read_rows(stored: StoredTensors, parts: list[StoredPart], first: int, rows: Tensor) -> None:
    """Fill `rows`, which are a parameter's rows from `first` on, from that parameter's `parts`."""
    if not rows.numel():
        return
    if not rows.ndim:
        rows.copy_(stored.read(parts[0].name))
        return
    for part in parts:
        for slices, target in _overlap(part, first, rows):
            target.copy_(stored.read(part.name, slices))


def _overlap(part: StoredPart, first: int, rows: Tensor) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """Slices of the stored tensor that lie in `rows`, each with the view of `rows` that it fills."""
    width = rows[0].numel()
    part_first, column = divmod(part.offset, width)
    # The dimension of the stored tensor that runs across the parameter's rows. One expert's matrix has none.
    across = next((dim for dim, size in enumerate(part.shape) if size > 1 and part.strides[dim] == width), None)
    part_rows = 1 if across is None else part.shape[across]
    start, stop = max(first, part_first), min(first + len(rows), part_first + part_rows)
    for row in range(start, stop, step := max(1, _READ_AT_ONCE // width)):
        shape, slices = list(part.shape), [slice(None)] * len(part.shape)
        if across is not None:
            shape[across] = min(step, stop - row)
            slices[across] = slice(row - part_first, row - part_first + shape[across])
        offset = int(rows.storage_offset()) + (row - first) * width + column
        yield tuple(slices), rows.as_strided(shape, part.strides, offset)


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.contiguous else function(*args, **kwargs or {})
