"""How the engine stores, updates and offloads its weights. Offloaded weights are restored bit for bit."""

import itertools
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from realsys.models.cpu.weight_memory import as_weight, reserve_weights
from realsys.models.cuda.streams import hand_over, side_stream
from realsys.models.cuda.virtual_memory import pinned_bytes
from realsys.serving.engine.buffers import Buffer
from realsys.serving.engine.model_version import ModelVersion, PooledVersion
from realsys.serving.engine.sleep import trim_heap

_ALIGNMENT = 512  # bytes, as in torch's allocator. The fastest matrix kernels need aligned operands


class Prepared(NamedTuple):
    """A version that is ready to be swapped in."""

    tensors: Mapping[str, Tensor]
    model_version: PooledVersion | None = None
    built_on: int = 0  # the revision of the store's weights on which `model_version` was built


class WeightStore(Protocol):
    @property
    def model_version(self) -> ModelVersion | None:
        """The model to run. None while the weights are offloaded."""

    def prepare(self, tensors: Mapping[str, Tensor]) -> Prepared:
        """The slow part of an update; any thread may call it. `tensors` may be a subset of the model's."""

    def swap(self, new: Prepared) -> None: ...

    def offload(self) -> None: ...

    def reload(self) -> None: ...


class SwappedWeights:
    """Each version has its own modules and tensors, so a swap copies nothing. For a CPU.

    `model` is on the CPU. `first` serves until the first update, and `build_version` builds the later ones.
    """

    def __init__(
        self, model: Any, first: ModelVersion, build_version: Callable[[Mapping[str, Tensor]], PooledVersion]
    ) -> None:
        self.model_version: ModelVersion | None = first
        self._model, self._build_version, self._revision = model, build_version, 0

    def prepare(self, tensors: Mapping[str, Tensor]) -> Prepared:
        revision = self._revision
        return Prepared(tensors, self._build_version(tensors), revision)

    def swap(self, new: Prepared) -> None:
        if new.built_on != self._revision:  # the weights that `new` does not replace changed since `prepare`
            new = self.prepare(new.tensors)
        assert new.model_version
        old, is_first = [self.model_version], self._revision == 0
        for name, parameter in self._model.named_parameters():
            parameter.data = new.model_version.weights[name]
        self.model_version = new.model_version if self.model_version else None
        self._revision += 1
        threading.Thread(target=_free, args=(old, is_first), daemon=True).start()  # it takes longer than a step

    def offload(self) -> None:
        """Move the weights to a deleted temporary file, of which only the memory map is kept."""
        self.model_version = None
        self._revision += 1
        parameters = dict(self._model.named_parameters())
        with tempfile.TemporaryDirectory(prefix="realsys-") as folder:
            save_file({name: each.data.contiguous() for name, each in parameters.items()}, f"{folder}/weights")
            mapped = load_file(f"{folder}/weights")
        for name, parameter in parameters.items():
            parameter.data = mapped[name]

    def reload(self) -> None:
        for parameter in self._model.parameters():
            parameter.data = as_weight(parameter.data, parameter.dtype)
        self.model_version = self._build_version({})
        self._revision += 1

    def preallocate(self) -> None:
        """Move the weights into memory that later versions reuse, and reserve as much again for the next one."""
        self.model_version = None
        self.reload()
        trim_heap()
        reserve_weights(self._model.parameters())


def _free(versions: list[ModelVersion | None], from_heap: bool) -> None:
    """The weights that a model was loaded with are on the heap. Later versions are not, so none would reuse them."""
    versions.clear()
    if from_heap:
        trim_heap()


class InPlaceWeights:
    """On a GPU, a version is copied over the one before, because CUDA graphs hold the weights' addresses.

    It moves `model` to `device`. While the weights are offloaded, the model's parameters are their copy on the host.
    """

    def __init__(self, model: Any, device: torch.device, fixed_address: bool) -> None:
        self._parameters: dict[str, Tensor] = dict(model.named_parameters())
        sizes = (-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in self._parameters.values())
        *self._offsets, self._size = itertools.accumulate(sizes, initial=0)
        self._buffer, self._device = Buffer(self._size, device, fixed_address), device
        self._host: Tensor | None = None
        # The names updated since the last offload. Under LoRA these are only the adapter's.
        self._changed = set(self._parameters)
        self._move_to(self._buffer.data)
        self._model_version = ModelVersion(model.to(device))
        self.model_version: ModelVersion | None = self._model_version

    def prepare(self, tensors: Mapping[str, Tensor]) -> Prepared:
        if not self.model_version:  # offloaded: the GPU's memory is in use by another process
            return Prepared(tensors)
        with side_stream(self._device):
            staged = {name: tensor.detach().to(self._device) for name, tensor in tensors.items()}
        hand_over(staged.values())
        return Prepared(staged)

    @torch.no_grad()
    def swap(self, new: Prepared) -> None:
        for name, tensor in new.tensors.items():
            self._parameters[name].copy_(tensor)
        if self.model_version:  # while offloaded, the host copy itself was updated
            self._changed |= new.tensors.keys()

    def offload(self) -> None:
        self._host = pinned_bytes(self._size) if self._host is None else self._host
        self._move_to(self._host, only=self._changed)
        self._changed, self.model_version = set(), None
        self._buffer.offload()

    def reload(self) -> None:
        self._buffer.reload()
        self._move_to(self._buffer.data)
        self.model_version = self._model_version

    @torch.no_grad()
    def _move_to(self, data: Tensor, only: set[str] | None = None) -> None:
        """Make each parameter a view of `data`. Those outside `only` have their values there already."""
        for (name, parameter), offset in zip(self._parameters.items(), self._offsets, strict=True):
            view = data[offset : offset + parameter.nbytes].view(parameter.dtype).view(parameter.shape)
            if only is None or name in only:
                view.copy_(parameter)
            parameter.data = view
