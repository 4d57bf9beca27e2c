"""Saves and loads tensors by their shards through `torch.distributed.checkpoint`, on any numbers of ranks.

Each rank writes one safetensors file, in the layout of torch's `HuggingFaceStorageWriter`: its header says where each
shard begins. torch's own classes are changed in three ways:
- Each rank plans alone (`no_dist`), since torch's collectives pickle the plans.
- The writer streams. torch's holds all of a file's tensors on the host, and then their bytes too.
- The reader maps a file for one tensor at a time, since mapped pages count as the process's memory.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from realsys.distributed import ProcessGroup
from realsys.errors import ConfigError
from realsys.models.tensor_file import TensorFile, numbered_file

_SHARDS, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")  # that is `no_dist`


class StateShard(NamedTuple):
    """This rank's part of a tensor of `rows` rows. Without `rows`, every rank has the whole tensor."""

    tensor: Tensor
    first_row: int = 0
    rows: int | None = None

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        offsets = [0 if dim else self.first_row for dim in range(self.tensor.ndim)]
        return dcp.ChunkStorageMetadata(torch.Size(offsets), self.tensor.shape)

    @property
    def whole_shape(self) -> torch.Size:
        return self.tensor.shape if self.rows is None else torch.Size([self.rows, *self.tensor.shape[1:]])


def save_shards(folder: Path, stem: str, shards: Mapping[str, StateShard], group: ProcessGroup) -> str:
    """Write this rank's file, and return its name. Rank 0 writes the tensors that are not sharded."""
    own = {name: x for name, x in shards.items() if (not group.rank if x.rows is None else x.tensor.numel())}
    name = numbered_file(stem, group.rank, group.size)
    with _plain_errors():
        dcp.save({}, storage_writer=_Writer(folder / name), planner=_SavePlanner(own), no_dist=True)
    return name


class SavedShards:
    """The files that `save_shards` wrote on any number of ranks, or format 1's single file of whole tensors."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.name = folder / f"{stem}*.safetensors"
        self.paths = [*folder.glob(f"{stem}.safetensors"), *sorted(folder.glob(f"{stem}-*-of-*.safetensors"))]
        self._chunks: dict[str, list[dcp.ChunkStorageMetadata]] = {}
        self._places: dict[MetadataIndex, Path] = {}
        for path in self.paths:
            with self._reading(), safe_open(path, "pt") as file:
                starts = json.loads((file.metadata() or {}).get(_SHARDS, "{}"))
                for name in file.keys():  # noqa: SIM118
                    shape = torch.Size(file.get_slice(name).get_shape())
                    offsets = torch.Size(starts[name][_OFFSETS] if starts else [0] * len(shape))
                    self._chunks.setdefault(name, []).append(dcp.ChunkStorageMetadata(offsets, shape))
                    self._places[MetadataIndex(name, offsets)] = path
        self.names = self._chunks.keys()

    def load(self, shards: Mapping[str, StateShard]) -> None:
        """Fill the shards in place, reading only their rows."""
        saved: dict[str, Any] = {}
        for name, shard in shards.items():
            chunks, shape = self._chunks.get(name, []), shard.whole_shape
            fits = all(x.sizes[1:] == shape[1:] for x in chunks)
            if not chunks or not fits or sum(x.sizes.numel() for x in chunks) != shape.numel():
                raise ConfigError(f"{self.name} lacks {name}, of the shape {list(shape)}")
            saved[name] = dcp.TensorStorageMetadata(TensorProperties(shard.tensor.dtype), shape, chunks)
        reader = _Reader(self.name.parent, dcp.Metadata(saved, storage_data=self._places))
        with self._reading(), _plain_errors():
            dcp.load({}, storage_reader=reader, planner=_LoadPlanner(shards, saved), no_dist=True)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{self.name} can't be read: {error}") from None


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, StateShard]) -> None:
        super().__init__()
        self._shards = shards

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, shard in self._shards.items():
            data = TensorWriteData(shard.chunk, TensorProperties(shard.tensor.dtype), shard.whole_shape)
            items.append(dcp.WriteItem(MetadataIndex(name, shard.chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})  # the files' headers are the metadata

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._shards[index.fqn].tensor


class _Writer(dcp.HuggingFaceStorageWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path.parent), save_distributed=True)
        self._file = path

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[Any]:
        tensors = {item.index.fqn: planner.resolve_data(item) for item in plan.items}
        starts = {item.index.fqn: {_OFFSETS: item.index.offset} for item in plan.items}
        file = TensorFile(self._file, tensors, {_SHARDS: json.dumps(starts), "DCP_VERSION": "1.0"})
        for name, tensor in tensors.items():
            file.write(name, tensor)
        return _done([])


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Mapping[str, StateShard], saved: Mapping[str, dcp.TensorStorageMetadata]) -> None:
        super().__init__()
        self._shards, self._saved = shards, saved

    def create_local_plan(self) -> dcp.LoadPlan:
        wanted = {name: shard.chunk for name, shard in self._shards.items() if shard.tensor.numel()}
        reads = (create_read_items_for_chunk_list(name, self._saved[name], [chunk]) for name, chunk in wanted.items())
        return dcp.LoadPlan([item for of_tensor in reads for item in of_tensor])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._shards[index.fqn].tensor.detach()


class _Reader(dcp.HuggingFaceStorageReader):
    def __init__(self, folder: Path, metadata: dcp.Metadata) -> None:
        super().__init__(str(folder))
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            part = tuple(slice(x, x + length) for x, length in zip(item.storage_offsets, item.lengths, strict=True))
            with safe_open(self._metadata.storage_data[item.storage_index], "pt") as file:
                planner.resolve_tensor(item).copy_(file.get_tensor(item.storage_index.fqn)[part])
        return _done(None)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps a failure in an exception that `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
