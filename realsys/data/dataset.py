"""A dataset: rows by their number, from a file of any format, a folder or the hub."""

import functools
import hashlib
import os
import re

from realsys.config.data import could_be_on_hub
from realsys.data.arrow_rows import ArrowRows
from realsys.data.csv_rows import CsvRows
from realsys.data.json_rows import JsonRows
from realsys.data.rows import BadRow, FormatReader
from realsys.data.rows import Row as Row
from realsys.errors import ConfigError
from realsys.limits import MAX_DATASET_BYTES

_FORMATS = "JSON Lines, JSON or CSV in UTF-8 (in Excel, 'CSV UTF-8'), or as Parquet"


class PlacedRow(Row):
    """A row with the folder that its image paths are relative to, which differs between a run's datasets."""

    folder = ""


class Dataset:
    def __init__(self, path: str, subset: str | None = None, split: str = "train") -> None:
        self.path = path
        if os.path.isdir(path) or (could_be_on_hub(path) and not os.path.exists(path)):
            self.source: FormatReader = ArrowRows.from_datasets(path, subset, split)
            self._name, self._folder = f"{path}, split {split}", os.path.abspath(path)
        else:
            self.source = _read_file(path)
            self._name, self._folder = path, os.path.dirname(os.path.abspath(path))
        if not len(self.source):
            raise ConfigError(f"the dataset {self._name} has no rows")

    @classmethod
    def of_function(cls, file: str, function: str, folder: str) -> "Dataset":
        """The rows that a function gave, from their file. Image paths are relative to `folder`."""
        if not os.path.getsize(file):
            raise ConfigError(f"{function} gave no rows")
        dataset = cls(file)
        dataset._name, dataset._folder = function, folder
        return dataset

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for content in self.source.contents():
            digest.update(content)
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Row:
        try:
            return self.read(index)
        except BadRow as fault:
            raise ConfigError(f"{self.where(index)} {fault}") from None

    def read(self, index: int) -> PlacedRow:
        """Like indexing, but raises BadRow, for callers that add the row's location themselves."""
        row = PlacedRow(self.source.row(index))
        row.folder = self._folder
        return row

    def where(self, index: int) -> str:
        line = self.source.line(index) if self._name == self.path else None
        return f"{self._name}, row {index}" if line is None else f"{self._name}, line {line} (row {index})"


def _read_file(path: str) -> FormatReader:
    """Detect the format by content first and by suffix second, since a JSON Lines file may have any suffix."""
    try:
        if os.stat(path).st_size > MAX_DATASET_BYTES:
            raise ConfigError(f"{path} is over {MAX_DATASET_BYTES >> 30} GiB, the most that a dataset may be")
        with open(path, "rb") as raw:
            if raw.read(4) == b"PAR1":
                return ArrowRows.from_parquet(path)
        with open(path, encoding="utf-8-sig") as file:
            start = file.read(1 << 16).lstrip()
            file.seek(0)
            if "\0" in start:
                raise ConfigError(f"{path} is not UTF-8 text; save it as {_FORMATS}")
            if start and path.lower().endswith((".csv", ".tsv")) and not re.match(r'\{\s*"', start):
                return CsvRows(file)
            return JsonRows.from_array(file) if start.startswith("[") else JsonRows.from_lines(file)
    except FileNotFoundError:
        hint = ". For several files, give their folder" if path.endswith("]") else ""
        raise ConfigError(f"the dataset {path} can't be read: no such file{hint}") from None
    except OSError as error:
        raise ConfigError(f"the dataset {path} can't be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error.reason}); save it as {_FORMATS}") from None
