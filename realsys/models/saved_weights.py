"""Writes a model's weights under its original's tensor names, from one process or from all of a trainer's ranks.

transformers needs each tensor whole in one file, while a rank holds a few rows of every parameter. So each tensor
has an owner, to which the other ranks send their rows a piece at a time, and which writes it to a file of its own.
"""

import collections
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from realsys.distributed import SINGLE_PROCESS, ProcessGroup
from realsys.models.stored import StoredPart, StoredTensors, stored_parts
from realsys.models.tensor_file import TensorFile, numbered_file

INDEX = "model.safetensors.index.json"
PIECE_BYTES = 16 << 20
FILE_BYTES = 5 * 10**9


class Rows(NamedTuple):
    """Rows of the model's parameter or buffer `name`. A scalar counts as one row."""

    name: str
    start: int
    stop: int


class _Piece(NamedTuple):
    """`convert` turns the model's rows that it `needs` into rows of saved tensors, from their `first_row` on."""

    needs: list[Rows]
    convert: Callable[..., dict[str, Tensor]]
    first_row: int = 0


class _Unit(NamedTuple):
    """Saved tensors that have one owner. `like` has their shapes and dtypes."""

    like: dict[str, Tensor]
    pieces: list[_Piece]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.like.values())


class SavedWeights:
    """The plan of the files, which is the same on all ranks. It takes only names, shapes and dtypes from `model`.

    `source` is the original's folder. Of a parameter in `rows_per_rank`, each rank holds that many rows in turn;
    every rank can read all of the others. With `untie`, a tied output head is saved as a tensor of its own.
    `dtypes` has those of the parameters that are saved in another dtype than the model's.
    """

    def __init__(
        self,
        model: Any,
        source: Path,
        ranks: int = 1,
        rows_per_rank: Mapping[str, int] | None = None,
        untie: bool = False,
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        self._model, self._rows_per_rank, self.original = model, rows_per_rank or {}, StoredTensors(source)
        self.like = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in model.state_dict().items()}
        for name, first in ({name: name for name in self.like} | _tied_names(model)).items():
            self.like[name] = self.like[name].to((dtypes or {}).get(first, self.like[name].dtype))
        self.parts = {name: stored_parts(model, name, each, self.original) for name, each in self.like.items()}
        units = list(self._model_units(untie))
        saved, known = {name for unit in units for name in unit.like}, self.original.shapes.keys()
        if known and (unmatched := saved - known - self._untied(untie)):
            logging.getLogger("realsys").warning(
                "%s has no tensor named %s, so only the tensors that transformers loads are saved",
                source,
                min(unmatched),
            )
        else:
            units += map(self._unloaded_unit, sorted(known - saved))
        self._assign(units, ranks)

    def write(self, folder: Path, read: Callable[[Rows], Tensor], group: ProcessGroup = SINGLE_PROCESS) -> list[str]:
        """All ranks call this. `read` gives rows that this rank holds. Returns the names of this rank's files."""
        files: dict[str, TensorFile] = {}
        failure: Exception | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, like in self._files[group.rank].items():
                files |= dict.fromkeys(like, TensorFile(folder / name, like))
        except OSError as error:
            failure = error
        for pieces in itertools.zip_longest(*self._pieces):
            rows = self._exchange(pieces, read, group)  # also after a failure, since the other ranks wait for it
            if (piece := pieces[group.rank]) and not failure:
                try:
                    for name, tensor in piece.convert(*rows).items():
                        files[name].write(name, tensor, piece.first_row)
                except (OSError, SafetensorError) as error:
                    failure = error
        if failure:
            raise failure
        if not group.rank:
            self._write_index(folder)
        return list(self._files[group.rank])

    def _model_units(self, untie: bool) -> Iterator[_Unit]:
        tied, by_layer = _tied_names(self._model), collections.defaultdict(list)
        for name, parts in self.parts.items():
            if parts:
                yield from (self._view_unit(tied.get(name, name), part) for part in parts)
            elif name in tied:
                unit = self._converted_unit({name: tied[name]})
                if untie or unit.like.keys() <= self.original.shapes.keys():
                    yield unit
            else:  # a conversion may join several of a layer's parameters
                layer = re.match(r".*?\.\d+\.", name)
                by_layer[layer[0] if layer else name.rsplit(".", 2)[0]].append(name)
        yield from (self._converted_unit({name: name for name in names}) for names in by_layer.values())

    def _untied(self, untie: bool) -> set[str]:
        return set(self._convert({name: self.like[name] for name in _tied_names(self._model)})) if untie else set()

    def _view_unit(self, name: str, part: StoredPart) -> _Unit:
        """A saved tensor that is a view of the parameter `name`: all of it, or one expert's matrix, for example."""
        like = self.like[name]
        width = max(1, like.shape[1:].numel())
        first, column = divmod(part.offset, width)
        count = (
            1 + (column + sum((n - 1) * stride for n, stride in zip(part.shape, part.strides, strict=True))) // width
        )

        def view(shape: tuple[int, ...], rows: Tensor) -> dict[str, Tensor]:
            rows = rows.contiguous()
            return {part.name: rows.as_strided(shape, part.strides, int(rows.storage_offset()) + column)}

        pieces = [_Piece([Rows(name, first, first + count)], functools.partial(view, part.shape))]
        if part.shape[:1] == (count,) and part.strides[0] == width:  # its rows lie in the parameter's rows, one in each
            pieces, step = [], max(1, PIECE_BYTES // (width * like.itemsize))
            for row in range(0, count, step):
                needs = Rows(name, first + row, first + min(row + step, count))
                pieces.append(
                    _Piece([needs], functools.partial(view, (needs.stop - needs.start, *part.shape[1:])), row)
                )
        return _Unit({part.name: like.new_empty(part.shape)}, pieces)

    def _converted_unit(self, sources: dict[str, str]) -> _Unit:
        """For conversions that give no views, and originals without safetensors: the owner gets whole parameters."""

        def convert(*tensors: Tensor) -> dict[str, Tensor]:
            return self._convert({x: each.view(self.like[x].shape) for x, each in zip(sources, tensors, strict=True)})

        needs = [Rows(name, 0, self.like[name].shape[:1].numel()) for name in sources.values()]
        return _Unit(convert(*map(self.like.__getitem__, sources)), [_Piece(needs, convert)])

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        known, prefix = self.original.shapes, f"{self._model.base_model_prefix}."
        return {  # GPT-2 and others were saved from the base model, without its prefix
            name.removeprefix(prefix) if name not in known and name.removeprefix(prefix) in known else name: tensor
            for name, tensor in revert_weight_conversion(self._model, tensors).items()
        }

    def _unloaded_unit(self, name: str) -> _Unit:
        """A tensor of the original that transformers does not load, such as a multi-token prediction head's."""
        dtype = self._model.dtype if self.original.is_quantized(name) else self.original.read(name).dtype
        like = torch.empty(self.original.shapes[name], dtype=dtype, device="meta")
        return _Unit({name: like}, [_Piece([], lambda: {name: self.original.read(name).to(dtype)})])

    def _assign(self, units: list[_Unit], ranks: int) -> None:
        """A unit goes to the rank that holds all of its rows, as of an expert, or else to the least loaded."""
        owned, loads = [list[_Unit]() for _ in range(ranks)], [0] * ranks
        for unit in sorted(units, key=lambda unit: -unit.nbytes):
            holders = {rank for piece in unit.pieces for rows in piece.needs for rank in self._holders(rows)}
            owner = min(holders) if len(holders) == 1 else loads.index(min(loads))
            owned[owner].append(unit)
            loads[owner] += unit.nbytes
        contents = [(rank, like) for rank, its_units in enumerate(owned) for like in _in_files(its_units)]
        self._files: list[dict[str, dict[str, Tensor]]] = [{} for _ in owned]
        for index, (rank, like) in enumerate(contents):
            self._files[rank][numbered_file("model", index, len(contents))] = like
        self._pieces = [list[_Piece]() for _ in owned]
        for rank, unit in ((rank, unit) for rank, its_units in enumerate(owned) for unit in its_units):
            start = rank * len(unit.pieces) // ranks  # or all owners would ask the same rank for rows at once
            self._pieces[rank] += unit.pieces[start:] + unit.pieces[:start]

    def _holders(self, rows: Rows) -> dict[int, Rows]:
        """The ranks that hold these rows, each with its own. Empty for a tensor that is not sharded."""
        if not (each := self._rows_per_rank.get(rows.name)):
            return {}
        ranks = range(rows.start // each, -(-rows.stop // each))
        return {n: Rows(rows.name, max(rows.start, n * each), min(rows.stop, (n + 1) * each)) for n in ranks}

    def _exchange(
        self, pieces: Sequence[_Piece | None], read: Callable[[Rows], Tensor], group: ProcessGroup
    ) -> list[Tensor]:
        """Send each other rank what it needs for its piece. Returns the rows for this rank's piece."""
        needs = [piece.needs if piece else [] for piece in pieces]
        tensors, incoming = [], []
        for rows in needs[group.rank]:
            if (holders := self._holders(rows)).keys() <= {group.rank}:
                tensors.append(read(rows))
                continue
            like = self.like[rows.name]
            tensors.append(like.new_empty((rows.stop - rows.start, *like.shape[1:]), device="cpu"))
            for rank, held in holders.items():
                target = tensors[-1][held.start - rows.start : held.stop - rows.start]
                if rank == group.rank:
                    target.copy_(read(held))
                else:
                    incoming.append((rank, target))
        others = (*range(group.rank + 1, group.size), *range(group.rank))
        wanted = ((rank, self._holders(rows).get(group.rank)) for rank in others for rows in needs[rank])
        group.exchange(((rank, read(held).cpu()) for rank, held in wanted if held), incoming)
        return tensors

    def _write_index(self, folder: Path) -> None:
        if len(files := {name: like for of_rank in self._files for name, like in of_rank.items()}) > 1:
            size = sum(each.nbytes for like in files.values() for each in like.values())
            places = dict(sorted((tensor, name) for name, like in files.items() for tensor in like))
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def rows_of(tensors: Mapping[str, Tensor], rows: Rows, first_row: int = 0) -> Tensor:
    """Read from tensors that begin at the model's `first_row`."""
    return torch.atleast_1d(tensors[rows.name].detach())[rows.start - first_row : rows.stop - first_row]


def _tied_names(model: Any) -> dict[str, str]:
    """The second name of each tied parameter, with its first."""
    first = {each: name for name, each in model.named_parameters()}
    return {name: first[each] for name, each in model.named_parameters(remove_duplicate=False) if name != first[each]}


def _in_files(units: list[_Unit]) -> Iterator[dict[str, Tensor]]:
    like: dict[str, Tensor] = {}
    size = 0
    for unit in units:
        if like and size + unit.nbytes > FILE_BYTES:
            yield like
            like, size = {}, 0
        like |= unit.like
        size += unit.nbytes
    if like:
        yield like
