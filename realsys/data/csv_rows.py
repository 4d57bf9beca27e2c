"""CSV and TSV, as programs and spreadsheets save them. Every cell is text.

The header shows whether cells are separated by `,`, `;`, a tab or `|`, unless a first line such as `sep=;` states it.
Quoted cells may span lines. A byte-order mark, Windows line ends and blank rows make no difference.
"""

import collections
import csv
import itertools
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from realsys.data.rows import BadRow, Row
from realsys.errors import ConfigError

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200


class CsvRows:
    def __init__(self, file: TextIO) -> None:
        csv.field_size_limit(2**31 - 1)  # a prompt may well be over the default of 128 KiB
        self._records: list[list[str]] = []
        self._lines = array("q")
        head = list(itertools.islice(file, _SAMPLE_LINES))
        if stated := re.fullmatch(r'"?sep=(.)"?\1*\n?', head[0], re.IGNORECASE):
            head[0] = "\n"
        self._delimiter = stated[1] if stated else _find_delimiter(head, file.name)
        names = next(_non_empty(csv.reader(head, delimiter=self._delimiter)), [])
        spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # typed as `a, b`
        lines = itertools.chain(head, file)
        reader, start = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=spaced, strict=True), 1
        try:
            for record in reader:
                if any(map(str.strip, record)):
                    self._records.append(record)
                    self._lines.append(start)
                start = reader.line_num + 1
        except csv.Error as error:
            raise ConfigError(
                f"{file.name}, line {start}: a quote is out of place ({error}). "
                'A cell that has quotes stands between quotes, with its own doubled: "say ""hi"""'
            ) from None
        self._header_line = self._lines.pop(0) if self._records else 0
        self._names = [name.strip() for name in self._records.pop(0)] if self._records else []
        if twice := [name for name, count in collections.Counter(self._names).items() if name and count > 1]:
            raise ConfigError(f"{file.name}, line {self._header_line}: two columns are called {twice[0]!r:.60}")
        while self._names and not self._names[-1]:  # drop unnamed last columns, so that extra cells are noticed
            self._names.pop()

    def __len__(self) -> int:
        return len(self._records)

    def row(self, index: int) -> Row:
        cells, width = self._records[index], len(self._names)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            advice = f"; the header comes first, and a cell with {self._delimiter!r} needs quotes"
            advice = advice if len(cells) > width else ""
            raise BadRow(f"has {len(cells)} cells, where the header on line {self._header_line} has {width}{advice}")
        named = enumerate(zip(self._names, cells, strict=False))
        return {name or f"column_{place}": cell for place, (name, cell) in named if name or cell}

    def line(self, index: int) -> int:
        return self._lines[index]

    def contents(self) -> Iterator[bytes]:
        width = len(self._names)
        return (json.dumps(cells[:width]).encode() for cells in itertools.chain([self._names], self._records))


def _find_delimiter(head: list[str], path: str) -> str:
    """Guess from the header, since prompts are full of commas. If it has several, pick the one that fits the rows."""
    widths = {each: [len(cells) for cells in _non_empty(csv.reader(head, delimiter=each))] for each in _DELIMITERS}
    splitting = [each for each, found in widths.items() if found and found[0] > 1]
    usual = "\t" if path.lower().endswith(".tsv") else ","
    if len(splitting) < 2:
        return splitting[0] if splitting else usual
    whole = -1 if len(head) == _SAMPLE_LINES else None  # the sample may end within a row
    fitting = [each for each in splitting if len(set(widths[each][:whole])) == 1]
    if len(fitting) != 1:
        raise ConfigError(
            f"{path}: its columns may be separated by {' or '.join(map(repr, splitting))}; "
            f"say which on a first line such as sep={splitting[-1]}"
        )
    return fitting[0]


def _non_empty(records: Iterable[Any]) -> Iterator[list[str]]:
    return (cells for cells in records if any(cell.strip(_DELIMITERS + " ") for cell in cells))
