"""Opening a run's sources. A function's rows are written to a file once, so that all processes read the same."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from realsys.config import DataSource
from realsys.config.data import names_function
from realsys.data.dataset import Dataset
from realsys.errors import ConfigError, naming
from realsys.limits import GIB, MAX_DATASET_BYTES, MAX_FUNCTION_ROWS
from realsys.loading import accepted_arguments, load_object, split_spec


def open_source(source: DataSource, function_rows: Mapping[str, str]) -> Dataset:
    """`function_rows` has the file of each function's rows, by `DataSource.key`."""
    if source.selects and os.path.isfile(source.path):
        raise ConfigError(f"data.{source.key}: split and subset don't apply to a file, of which every row is read")
    if not names_function(source.path):
        return Dataset(source.path, source.subset, source.split)
    code = split_spec(source.path)[0]
    folder = os.path.dirname(code) if code.endswith(".py") else os.getcwd()
    return Dataset.of_function(function_rows[source.key], source.path, folder)


def rows_file(source: DataSource, folder: Path, earlier: Path | None) -> Path:
    """Call a source's function, and write its rows into `folder`.

    The function may be random, so a file in `earlier` from the same function, code and arguments is used instead.
    """
    with naming(f"data.{source.key}", source.path):
        function = load_object(source.path)
        if not callable(function):
            raise ConfigError(f"{source.path} should be a function that returns or yields rows")
        args = accepted_arguments(function, {"seed": source.run.seed}) | source.args
        try:
            inspect.signature(function).bind(**args)
        except TypeError as error:
            raise ConfigError(f"its args don't fit {source.path}: {error}") from None
        code, name = split_spec(source.path)
        identity = [Path(code).read_bytes().hex() if code.endswith(".py") else code, name, args]
        file = f"{source.key}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]}.jsonl"
        if earlier and (earlier / file).exists():
            return earlier / file
        with open(folder / file, "w", encoding="utf-8") as out:
            out.writelines(_lines(function(**args), source.path))
    return folder / file


def _lines(rows: Any, function: str) -> Iterator[str]:
    if not isinstance(rows, Iterable) or isinstance(rows, str | Mapping):
        raise ConfigError(f"{function} should return or yield rows, each a dict, and not give {rows!r:.80}")
    size = 0
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise ConfigError(f"row {number} of {function} should be a dict, not {row!r:.80}")
        try:
            line = json.dumps(dict(row), default=_as_json) + "\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"row {number} of {function} can't be saved as JSON: {error}") from None
        if number == MAX_FUNCTION_ROWS or (size := size + len(line)) > MAX_DATASET_BYTES:
            raise ConfigError(
                f"{function} gives over {MAX_FUNCTION_ROWS:,} rows or {MAX_DATASET_BYTES // GIB} GiB. All rows are "
                "made before the run starts, so make it stop, as with itertools.islice"
            )
        yield line


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    raise TypeError(f"it has a value of the type {type(value).__name__}. Give an image as a path or a data: URL")
