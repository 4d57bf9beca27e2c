"""What every kind of dataset offers."""

from collections.abc import Iterator
from typing import Any, Protocol

Row = dict[str, Any]

# A column is suggested only if it is this like the name: a wrong guess could put the answer into the prompt.
COLUMN_LIKENESS = 0.8


class BadRow(ValueError):
    """Its message goes on from the row's place: "is not JSON"."""


class Source(Protocol):
    def __len__(self) -> int: ...

    def row(self, index: int) -> Row:
        """A new one each time. Raises BadRow."""

    def line(self, index: int) -> int | None: ...

    def contents(self) -> Iterator[bytes]:
        """What the digest is made of: the rows, whichever way they were saved."""


def lookup(row: Row, column: str) -> Any:
    """A column's value, or with dots a field's within one. None where there is none."""
    if column in row:
        return row[column]
    value: Any = row
    for name in column.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
