"""Writes the non-numeric values that rewards log to logs/reward_extras.jsonl."""

import json
import sys
from pathlib import Path
from typing import Any

from realsys.masking import mask_values

MAX_BYTES = 256 << 20


class Notes:
    def __init__(self, run_dir: str) -> None:
        self._path, self._stopped = Path(run_dir, "logs", "reward_extras.jsonl"), False

    def write(self, lines: list[dict[str, Any]]) -> None:
        if self._stopped or not lines or not self._path.parent.is_dir():  # outside a run there is no folder
            return
        try:
            with open(self._path, "ab", buffering=0) as file:  # in one write, since other workers add to it too
                if file.tell() >= MAX_BYTES:
                    raise OSError(f"it has {MAX_BYTES >> 20} MiB")
                file.write("".join(json.dumps(mask_values(line)) + "\n" for line in lines).encode())
        except OSError as error:
            self._stopped = True
            print(f"nothing more is written to {self._path}: {error}", file=sys.stderr)
