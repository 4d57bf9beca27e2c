"""Validates and collects the tensors that an external trainer sends, until they make up a version."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from realsys.models.cuda.streams import hand_over, side_stream
from realsys.protocol import WeightsRefused
from realsys.weights.serialization import device_of, read_header


class Staging:
    """One refused tensor invalidates the whole update, so that its other tensors can't mix with another update's.

    On a GPU the checks run on the side stream. On the default stream, each would queue up between two decode steps.
    """

    def __init__(self, model: Any) -> None:
        self.names: set[str] = set()  # all that have arrived, refused ones too
        self._tensors: dict[str, Tensor] = {}
        self._fault: str | None = None
        self._current, self._buffers = dict(model.named_parameters()), dict(model.named_buffers())
        first = {parameter: name for name, parameter in self._current.items()}
        self._canonical_names = {
            name: first[each] for name, each in model.named_parameters(remove_duplicate=False)
        }  # Tied parameters have several names. Each maps to the one that `named_parameters` lists.

    @property
    def missing(self) -> list[str]:
        covered = {self._canonical_names.get(name) for name in self.names}
        return [name for name in self._current if name not in covered]

    def check(self, name: str, shape: list[int]) -> None:
        if name not in self._canonical_names:
            raise WeightsRefused(f"the model has no tensor named {name!r:.200}")
        if shape != (wanted := list(self._current[self._canonical_names[name]].shape)):
            raise WeightsRefused(f"the shape of {name} is {shape}, not {wanted}")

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
        if self._fault:
            raise WeightsRefused(self._fault)

    def invalidate(self, fault: str) -> None:
        self._fault, self._tensors = self._fault or fault, {}

    def take(self, partial: bool) -> dict[str, Tensor]:
        if self._fault:
            raise WeightsRefused(self._fault)
        if (missing := self.missing) and not (partial and self._tensors):
            more = ", ..." if len(missing) > 3 else ""
            raise WeightsRefused(f"it lacks {', '.join(missing[:3])}{more}")
        hand_over(self._tensors.values())
        return self._tensors

    def _add(self, name: str, tensor: Tensor) -> None:
        if name in self._buffers:
            if not _same(self._buffers[name], tensor):
                raise WeightsRefused(f"{name} has changed, and only parameters can be updated")
            return
        self.check(name, list(tensor.shape))
        canonical = self._canonical_names[name]
        tensor = tensor.to(self._current[canonical].dtype)
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise WeightsRefused(f"{name} is not finite")
        if canonical in self._tensors and not _same(self._tensors[canonical], tensor):
            raise WeightsRefused(f"{name} is tied to another tensor in this model, and differs from it")
        self._tensors[canonical] = tensor


def read_folder(folder: str) -> dict[str, Tensor]:
    """Read a folder's tensors into memory, since some trainers delete the folder as soon as the update is answered."""
    try:
        if not (paths := sorted(Path(folder).glob("model*.safetensors"))):
            raise WeightsRefused(f"{folder} {'has no model*.safetensors' if Path(folder).is_dir() else 'is no folder'}")
        return {name: tensor for path in paths for name, tensor in _read(path)}
    except (OSError, SafetensorError, ValueError) as error:
        raise WeightsRefused(f"{folder} can't be read ({error})") from None


def _read(path: Path) -> Iterator[tuple[str, Tensor]]:
    """safetensors validates the file, but the data is read without its memory map: unmapping would hold the GIL."""
    with safe_open(path, "pt") as checked, open(path, "rb") as file:
        entries = json.loads((head := read_header(file))[8:])
        for name in checked.keys():  # noqa: SIM118
            tensor = torch.empty_like(checked.get_tensor(name))
            file.seek(len(head) + entries[name]["data_offsets"][0])
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) < tensor.nbytes:
                raise ValueError(f"{path.name} is cut short")
            yield name, tensor


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return torch.equal(ours, theirs.to(ours))
