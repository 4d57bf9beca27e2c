"""Validates and collects the tensors that an external trainer sends, until they make up a version."""

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from realsys.models.cpu.weight_memory import as_weight, empty_weight
from realsys.models.cuda.streams import hand_over, side_stream
from realsys.models.stored import StoredPart, saved_parts
from realsys.protocol import WeightsRefused
from realsys.weights.serialization import Weights, device_of, read_header

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_CAST_AT_ONCE = 1 << 21  # elements


class CheckpointNames:
    """Where a checkpoint's tensors go in the model: each expert's matrices are rows of one parameter, for example."""

    def __init__(self, model: Any, weights: Mapping[str, Tensor]) -> None:
        """`weights` has the parameters' whole shapes."""
        self._model, self._shapes = model, {name: each.shape for name, each in weights.items()}

    @functools.cached_property
    def parts(self) -> dict[str, list[StoredPart]]:
        """For each parameter and buffer. It is slow to make, and trainers that use the model's names never need it."""
        tensors = (*self._model.named_parameters(remove_duplicate=False), *self._model.named_buffers())
        return {name: saved_parts(self._model, name, self._shapes.get(name, own.shape)) for name, own in tensors}

    @functools.cached_property
    def places(self) -> dict[str, tuple[str, StoredPart]]:
        """For each name in a checkpoint, the model's tensor and the part of it."""
        return {part.name: (name, part) for name, parts in self.parts.items() for part in parts}


class Staging:
    """One refused tensor invalidates the whole update, so that its other tensors can't mix with another update's.

    A tensor may come under the model's name for it, or in the parts and under the names that a checkpoint has.
    On a GPU the checks run on the side stream. On the default stream, each would queue up between two decode steps.
    """

    def __init__(
        self,
        model: Any,
        weights: dict[str, Tensor] | None = None,
        checkpoint_names: CheckpointNames | None = None,
        tensors: Any = None,
    ) -> None:
        """A tensor-parallel server gives its `weights` with their whole shapes, and a mapping to put `tensors` in."""
        self.names: set[str] = set()  # all that have arrived, refused ones too
        self.fault: str | None = None
        self._tensors: dict[str, Tensor] = {} if tensors is None else tensors
        self._incomplete: dict[str, tuple[Tensor, set[str]]] = {}  # tensors that come in parts, and the parts to come
        self._current, self._buffers = weights or dict(model.named_parameters()), dict(model.named_buffers())
        self._checkpoint = checkpoint_names or CheckpointNames(model, self._current)
        first = {parameter: name for name, parameter in model.named_parameters()}
        # Tied parameters have several names. Each maps to the one that `named_parameters` lists.
        self._canonical_names = {name: first[each] for name, each in model.named_parameters(remove_duplicate=False)}

    @property
    def missing(self) -> list[str]:
        covered = {self._canonical_names.get(name) for name in self.names}
        return [name for name in self._current if name not in covered]

    def check(self, name: str, shape: list[int]) -> tuple[str, StoredPart] | None:
        """If the tensor is one of a checkpoint's, and not the model's own, returns its place."""
        own = self._own(name)
        if own is not None and list(own.shape) == shape:
            return None
        place = self._checkpoint.places.get(name)
        if place and list(place[1].shape) == shape:
            return place
        if own is not None or place:
            wanted = place[1].shape if place else own.shape  # type: ignore[union-attr]
            raise WeightsRefused(f"the shape of {name} is {shape}, not {list(wanted)}")
        raise WeightsRefused(f"the model has no tensor named {name!r:.200}")

    def is_redundant(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether `tensors` are only aliases of tied weights that already serve.

        They arrive after an update that was complete without them, and must not start a new one.
        """
        if self.names or any(self._canonical_names.get(name, name) == name for name in tensors):
            return False
        with side_stream(device_of(self._current)):
            return all(_same(self._current[self._canonical_names[name]], tensor) for name, tensor in tensors.items())

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        self.names |= tensors.keys()
        try:
            with side_stream(device_of(self._current)):
                for name, tensor in tensors.items():
                    self._add(name, tensor)
        except WeightsRefused as error:
            self.invalidate(str(error))
        if self.fault:
            raise WeightsRefused(self.fault)

    def invalidate(self, fault: str) -> None:
        self.fault, self._tensors, self._incomplete = self.fault or fault, {}, {}

    def take(self, partial: bool) -> dict[str, Tensor]:
        if self.fault:
            raise WeightsRefused(self.fault)
        missing = sorted(name for _, to_come in self._incomplete.values() for name in to_come)
        if missing or ((missing := self.missing) and not (partial and self._tensors)):
            more = ", ..." if len(missing) > 3 else ""
            raise WeightsRefused(f"it lacks {', '.join(missing[:3])}{more}")
        if isinstance(self._tensors, dict):
            hand_over(self._tensors.values())
        return self._tensors

    def _own(self, name: str) -> Tensor | None:
        return self._current[self._canonical_names[name]] if name in self._canonical_names else self._buffers.get(name)

    def _add(self, name: str, tensor: Tensor) -> None:
        place = self.check(name, list(tensor.shape))
        if tensor.dtype not in _FLOATS and (place[0] if place else name) not in self._buffers:
            raise WeightsRefused(f"{name} is {tensor.dtype}, and quantised weights can't be sent")
        if place is None:
            self._add_whole(name, tensor)
            return
        whole_name, part = place
        if whole_name not in self._incomplete:
            own = self._own(whole_name)
            assert own is not None
            device = tensor.device if own.is_meta else own.device
            parts = {each.name for each in self._checkpoint.parts[whole_name]}
            room = empty_weight(own.shape, own.dtype) if own.is_cpu else own.new_empty(own.shape, device=device)
            self._incomplete[whole_name] = room, parts
        whole, to_come = self._incomplete[whole_name]
        whole.as_strided(part.shape, part.strides, part.offset).copy_(tensor)
        to_come.discard(name)
        if not to_come:
            del self._incomplete[whole_name]
            self.names.add(whole_name)
            self._add_whole(whole_name, whole)

    def _add_whole(self, name: str, tensor: Tensor) -> None:
        if name in self._buffers:
            if not _same(self._buffers[name], tensor):
                raise WeightsRefused(f"{name} has changed, and only parameters can be updated")
            return
        canonical = self._canonical_names[name]
        own = self._current[canonical]
        # A sleeping GPU server's parameters are on the host, so the new ones stay there too.
        tensor = as_weight(tensor, own.dtype) if own.is_cpu else tensor.to(own.dtype)
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise WeightsRefused(f"{name} is not finite")
        if canonical in self._tensors and not _same(self._tensors[canonical], tensor):
            raise WeightsRefused(f"{name} is tied to another tensor in this model, and differs from it")
        self._tensors[canonical] = tensor


def read_folder(folder: str, current: Weights) -> dict[str, Tensor]:
    """Read a folder's tensors into memory, since some trainers delete the folder as soon as the update is answered.

    One that can replace a CPU's tensor in `current` is read straight into the dtype and memory in which it will serve.
    """
    try:
        if not (paths := sorted(Path(folder).glob("model*.safetensors"))):
            raise WeightsRefused(f"{folder} {'has no model*.safetensors' if Path(folder).is_dir() else 'is no folder'}")
        return {name: tensor for path in paths for name, tensor in _read(path, current)}
    except (OSError, SafetensorError, ValueError) as error:
        raise WeightsRefused(f"{folder} can't be read ({error})") from None


def _read(path: Path, current: Weights) -> Iterator[tuple[str, Tensor]]:
    """safetensors validates the file, but the data is read without its memory map: unmapping would hold the GIL."""
    with safe_open(path, "pt") as checked, open(path, "rb") as file:
        entries = json.loads((head := read_header(file))[8:])
        for name in checked.keys():  # noqa: SIM118
            stored, own = checked.get_tensor(name), current.get(name)
            if own is not None and own.is_cpu and own.shape == stored.shape and stored.dtype in _FLOATS:
                tensor = empty_weight(own.shape, own.dtype)
            else:
                tensor = torch.empty_like(stored)
            file.seek(len(head) + entries[name]["data_offsets"][0])
            if tensor.dtype is stored.dtype:
                _fill(tensor, file)
            else:
                for part in tensor.view(-1).split(_CAST_AT_ONCE):
                    part.copy_(_fill(stored.new_empty(len(part)), file))
            yield name, tensor


def _fill(tensor: Tensor, file: BinaryIO) -> Tensor:
    if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) < tensor.nbytes:  # type: ignore[attr-defined]
        raise ValueError(f"{Path(file.name).name} is cut short")
    return tensor


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return torch.equal(ours, theirs.to(ours))
