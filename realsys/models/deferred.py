"""Starts a model that will be sharded, without any rank holding or reading all of it.

The model is built on the meta device. Until it is sharded, its matrices are random stand-ins, one for each shape, which
all layers share. So LoRA and the fast paths' trials can run as usual, in the memory of one layer and the embeddings.
Each rank then reads its own rows.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys.models.adapter_folder import merged_adapter
from realsys.models.loading import kept_in_float32
from realsys.models.lora import Adapter
from realsys.models.outline import meta_model
from realsys.models.saved_adapter import open_adapter
from realsys.models.stored import StoredPart, StoredTensors, read_rows, stored_parts

_STAND_IN_SPREAD = 0.02  # the usual initialisation
_STAND_IN_PERIOD = 1_000_003  # a prime, so that rows don't repeat

RowReader = Callable[[int, Tensor], None]  # fills a tensor with a parameter's rows, from the given one on


class DeferredWeights:
    """`model` has stand-ins until `take_readers` is called. Make one with `defer_weights`."""

    def __init__(
        self, model: Any, stored: StoredTensors, parts: dict[str, list[StoredPart]], merged: Adapter | None
    ) -> None:
        self.model, self._stored, self._parts, self._merged = model, stored, parts, merged
        self._owners: dict[str, tuple[torch.nn.Module, str]] = {}  # of the stand-ins. An adapter changes their paths
        self._stand_ins: dict[tuple[torch.Size, torch.dtype], Tensor] = {}

    def materialise(self, dtype: torch.dtype, device: torch.device) -> None:
        """Read the vectors and buffers, which are small, and give each matrix its stand-in."""
        model, stand_ins, in_float32 = self.model, self._stand_ins, kept_in_float32(self.model, dtype)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
        model.initialize_weights()  # computes the buffers that are not stored, such as RoPE's frequencies
        for name, parts in self._parts.items():
            path, _, attribute = name.rpartition(".")
            meta = getattr(module := model.get_submodule(path), attribute)
            key = meta.shape, torch.float32 if name in in_float32 else meta.dtype
            is_parameter = isinstance(meta, torch.nn.Parameter)
            if is_parameter and meta.ndim > 1:
                if key not in stand_ins:
                    stand_ins[key] = _stand_in(*key, device)
                value, self._owners[name] = stand_ins[key], (module, attribute)
            else:
                read_rows(self._stored, parts, 0, value := torch.empty(key[0], dtype=key[1], device=device))
            if is_parameter:  # swapped in place, so that tied weights stay tied
                torch.utils.swap_tensors(meta, torch.nn.Parameter(value))
            else:
                setattr(module, attribute, value)
        model.to(device).eval()

    def take_readers(self) -> dict[str, RowReader]:
        """Free the stand-ins. Returns what reads each of those parameters, by the name that it has now."""
        for stand_in in self._stand_ins.values():  # an adapter still refers to the parameters that FSDP has replaced
            stand_in.untyped_storage().resize_(0)
        paths = {module: path for path, module in self.model.named_modules()}
        return {
            f"{paths[module]}.{attribute}".removeprefix("."): functools.partial(self._read, name)
            for name, (module, attribute) in self._owners.items()
        }

    def _read(self, name: str, first: int, rows: Tensor) -> None:
        read_rows(self._stored, self._parts[name], first, rows)
        if self._merged:
            self._merged.merge_rows(name, first, rows)


def _stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same on every rank, so that their trials have the same outcome. Repeating values is quicker than drawing."""
    size, generator = shape.numel(), torch.Generator().manual_seed(shape.numel())
    values = _STAND_IN_SPREAD * torch.randn(min(size, _STAND_IN_PERIOD), generator=generator)
    return values.to(device, dtype).repeat(-(-size // len(values)))[:size].view(shape)


def defer_weights(folder: str, files: str, dtype: torch.dtype, device: torch.device) -> DeferredWeights | None:
    """The architecture in `folder`, for the weights in `files`. None if only transformers itself can load those."""
    model, stored = meta_model(folder, dtype), StoredTensors(Path(files))
    persistent, parts = model.state_dict().keys(), {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in persistent:
            if (found := stored_parts(model, name, tensor, stored)) is None:
                logging.getLogger("realsys").warning(
                    "%s has no safetensors from which to slice %s, so each rank loads the whole model", files, name
                )
                return None
            parts[name] = found
    merged = open_adapter(model, saved) if (saved := merged_adapter(files)) else None
    (deferred := DeferredWeights(model, stored, parts, merged)).materialise(dtype, device)
    return deferred
