"""Parquet files, and what `datasets` loads from the hub or a folder. Both stay Arrow tables until a row is used."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from realsys.data.rows import BadRow, Row
from realsys.data.serialization import pack
from realsys.errors import ConfigError, hub_failure, needs, suggestion
from realsys.limits import MAX_DATASET_BYTES

_BATCH_ROWS = 64  # few, since rows may hold images
_CALLS_OR_SCHEMAS = re.compile(r"\b(tool_calls|function): |\bparameters: struct<.*\bproperties: ")


class ArrowRows:
    def __init__(self, table: Any) -> None:
        self._table = table
        self._with_json = [field for field in table.schema if "arrow.json" in str(field.type)]
        self._with_tools = [field.name for field in table.schema if _CALLS_OR_SCHEMAS.search(str(field.type))]

    @classmethod
    def from_parquet(cls, path: str) -> "ArrowRows":
        with needs("data"):
            import pyarrow
            import pyarrow.parquet
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                if sum(group.total_byte_size for group in groups) > MAX_DATASET_BYTES:
                    raise ConfigError(f"{path} unpacks to over {MAX_DATASET_BYTES >> 30} GiB, a dataset's limit")
                # In batches: a nested column of over 2 GiB can't be read at once.
                return cls(pyarrow.Table.from_batches(file.iter_batches(1024), file.schema_arrow))
        except (pyarrow.ArrowException, OSError) as error:
            raise ConfigError(f"{path} is not a whole Parquet file ({error})") from None

    @classmethod
    def from_datasets(cls, name: str, subset: str | None, split: str) -> "ArrowRows":
        with needs("data"):
            import datasets
        saved = any(os.path.exists(os.path.join(name, mark)) for mark in ("state.json", "dataset_dict.json"))
        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        try:
            found = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset, split=split)
        except Exception as error:  # the errors of datasets, the hub and the HTTP library have no common base
            # The hub's and the network's errors are OSErrors. Others, such as an unknown subset, list the choices.
            if isinstance(error, OSError) and not os.path.isdir(name):
                raise ConfigError(f"the dataset {name} is no file here, and {hub_failure(error)}") from None
            reason = " ".join(str(error.__cause__ or error).split())[:400] or type(error).__name__
            raise ConfigError(
                f"the dataset {name} can't be loaded (subset {subset or 'not given'}, split {split}): {reason}"
            ) from None
        if isinstance(found, dict):
            if split not in found:
                raise ConfigError(f"the dataset {name} has no split {split!r}{suggestion(split, found)}")
            found = found[split]
        return cls(found.with_format("arrow")[:])  # as stored, so that images stay the bytes of their files

    def __len__(self) -> int:
        return self._table.num_rows

    def row(self, index: int) -> Row:
        try:
            (row,) = self._table.slice(range(len(self))[index], 1).to_pylist()
            row |= {name: _without_padded_nulls(row[name]) for name in self._with_tools}
            return row | {field.name: _parse_json(row[field.name], field.type) for field in self._with_json}
        except (ValueError, OverflowError) as error:
            raise BadRow(f"has a value that can't be read ({error})") from None

    def line(self, index: int) -> None:
        return None

    def contents(self) -> Iterator[bytes]:
        for batch in self._table.to_batches(_BATCH_ROWS):
            with contextlib.suppress(ValueError, OverflowError):  # such a row is refused when the rows are checked
                yield from map(pack, batch.to_pylist())


def _without_padded_nulls(value: Any) -> Any:
    """Arrow gives each call the arguments of all the others, as nulls, and each tool's schema their properties."""
    if isinstance(value, dict):
        return {key: _without_padded_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_padded_nulls, value)] if isinstance(value, list) else value


def _parse_json(value: Any, kind: Any) -> Any:
    """`datasets` stores fields of mixed types as JSON text, at any depth."""
    if isinstance(value, str) and "arrow.json" in str(kind):
        return json.loads(value)
    if isinstance(value, dict) and kind.num_fields:
        return {field.name: _parse_json(value[field.name], field.type) for field in kind if field.name in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parse_json(item, kind.value_type) for item in value]
    return value
