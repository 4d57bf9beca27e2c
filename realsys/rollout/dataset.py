"""A dataset in JSON Lines. Rows are kept as text and parsed when they are used, which takes far less memory."""

import hashlib
import json
from array import array
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError, suggestion
from realsys.runs.config import Data

MAX_FILE_BYTES = 8 << 30

Row = dict[str, Any]


class Dataset:
    def __init__(self, path: str) -> None:
        self.path = path
        self._lines: list[str] = []
        self._numbers = array("q")
        digest = hashlib.sha256()
        try:
            if Path(path).stat().st_size > MAX_FILE_BYTES:
                raise ConfigError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB, the most that a dataset may be")
            with open(path, encoding="utf-8-sig") as file:
                for number, line in enumerate(file, 1):
                    if line := line.strip():
                        self._lines.append(line)
                        self._numbers.append(number)
                        digest.update(line.encode() + b"\n")
        except OSError as error:
            raise ConfigError(f"the dataset {path} can't be read: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path} is not UTF-8 text ({error.reason}); save it as JSON Lines in UTF-8") from None
        if not self._lines:
            raise ConfigError(f"the dataset {path} has no rows")
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        try:
            row = json.loads(self._lines[index])
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ConfigError(f"{self.where(index)} is not JSON ({reason}); each line holds one object") from None
        if not isinstance(row, dict):
            raise ConfigError(f"{self.where(index)} is not a JSON object; each line holds one")
        return row

    def where(self, index: int) -> str:
        return f"{self.path}, line {self._numbers[index]} (row {index})"

    def check(self, prompt_key: str, needed: dict[str, str]) -> None:
        """Raise for the first row that is malformed. `needed` maps columns to the rewards that require them."""
        for index in range(len(self)):
            row = self[index]
            if prompt_key not in row:
                raise ConfigError(
                    f"{self.where(index)} has no {prompt_key!r} (data.prompt_key){suggestion(prompt_key, row)}"
                )
            if fault := _prompt_fault(row[prompt_key]):
                raise ConfigError(f"{self.where(index)}: its {prompt_key!r} {fault}")
            for column, reward in needed.items():
                if column not in row:
                    raise ConfigError(
                        f"{self.where(index)} has no {column!r}, which {reward} takes{suggestion(column, row)}"
                    )


def open_datasets(settings: Data) -> dict[str, Dataset]:
    return {name: Dataset(path) for name in ("train", "eval") if (path := getattr(settings, name))}


def _prompt_fault(prompt: Any) -> str | None:
    if not isinstance(prompt, str | list):
        return f"should be text or a list of chat messages, not {json.dumps(prompt)[:40]}"
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        return "is empty"
    for message in [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt:
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            return "has a message that is not an object with a 'role' and a 'content' of text"
        try:
            message["content"].encode()
        except UnicodeEncodeError:
            return "has half of a surrogate pair, which is not text"
    return None
