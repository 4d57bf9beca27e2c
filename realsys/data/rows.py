"""The interface that each dataset format implements, and looking a column up in a row."""

from collections.abc import Iterator
from typing import Any, Protocol

Row = dict[str, Any]

# The least similarity for suggesting a column. It is high, since a wrong guess could put the answer into the prompt.
COLUMN_LIKENESS = 0.8


class BadRow(ValueError):
    """The message continues a sentence that starts with the row's location, as in "is not JSON"."""


class FormatReader(Protocol):
    def __len__(self) -> int: ...

    def row(self, index: int) -> Row:
        """Returns a new dict at each call. Raises BadRow."""

    def line(self, index: int) -> int | None: ...

    def contents(self) -> Iterator[bytes]:
        """The bytes that the dataset's digest hashes: the rows, without the file's own formatting."""


def lookup(row: Row, column: str) -> Any:
    """A column's value, or a nested field's for a dotted name. None if it is missing."""
    if column in row:
        return row[column]
    value: Any = row
    for name in column.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
