"""JSON Lines and JSON. Rows are kept as text and parsed when they are used, which takes far less memory."""

import json
import os
from array import array
from collections.abc import Iterator
from typing import TextIO

from realsys.data.rows import BadRow, Row
from realsys.errors import ConfigError
from realsys.limits import MAX_JSON_ARRAY_BYTES, TOO_DEEP, TooDeep, parse_json


class JsonRows:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._lines = array("q")

    @classmethod
    def from_lines(cls, file: TextIO) -> "JsonRows":
        rows = cls()
        for number, line in enumerate(file, 1):
            if line := line.strip():
                rows._texts.append(line)
                rows._lines.append(number)
        if rows._texts[:1] == ["{"]:
            raise ConfigError(
                f"{file.name} has an object that spans lines; a dataset is an array of objects, or an object a line"
            )
        return rows

    @classmethod
    def from_array(cls, file: TextIO) -> "JsonRows":
        if os.fstat(file.fileno()).st_size > MAX_JSON_ARRAY_BYTES:
            raise ConfigError(
                f"{file.name} is over {MAX_JSON_ARRAY_BYTES >> 30} GiB, the most for a JSON array; "
                "use JSON Lines or Parquet"
            )
        rows, text = cls(), file.read()
        try:
            rows._texts = [json.dumps(item) for item in json.loads(text)]
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{file.name} is not a JSON array of objects ({error})") from None
        return rows

    def __len__(self) -> int:
        return len(self._texts)

    def row(self, index: int) -> Row:
        try:
            row = parse_json(self._texts[index])
        except TooDeep:
            raise BadRow(TOO_DEEP) from None
        except ValueError as error:
            reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise BadRow(f"is not JSON ({reason}); each line holds one object") from None
        if not isinstance(row, dict):
            raise BadRow("is not a JSON object")
        return row

    def line(self, index: int) -> int | None:
        return self._lines[index] if self._lines else None

    def contents(self) -> Iterator[bytes]:
        return (text.encode() + b"\n" for text in self._texts)
