"""Relays a spawned worker's output to the terminal and its log, and keeps the last lines for a crash report."""

import asyncio
import collections
import contextlib
import os
import sys
import time
from pathlib import Path
from typing import IO

from realsys.errors import printable
from realsys.launch.capped_log import CappedLog
from realsys.launch.placement import ProcessHandle
from realsys.masking import StreamMask, mask

MAX_LINE_BYTES = 1 << 16
LAST_LINES = 40
# Rate limit on a worker's output in the terminal: the burst, and then the bytes per second.
SHOWN_BYTES, SHOWN_BYTES_PER_SECOND = 1 << 20, 1 << 14


class Output:
    def __init__(self, name: str, process: ProcessHandle, log_dir: Path | None) -> None:
        self._name = name
        self._log = CappedLog(log_dir / f"{name.replace('/', '_')}.log") if log_dir else None
        self._allowance, self._allowance_at, self._muted = float(SHOWN_BYTES), time.monotonic(), False
        self._partial: dict[IO[bytes], bytes] = {process.stdout: b"", process.stderr: b""}
        self._stderr, self._hidden_until = process.stderr, 0.0
        self._masks = {pipe: StreamMask() for pipe in self._partial}
        self._last: collections.deque[str] = collections.deque(maxlen=LAST_LINES)
        for pipe in self._partial:
            os.set_blocking(pipe.fileno(), False)
            asyncio.get_running_loop().add_reader(pipe, self._read, pipe)

    def note(self, text: str) -> None:
        """Add the controller's own line to the log."""
        self._write_log(f"[controller] {mask(text)}\n".encode(errors="replace"))

    def hide_errors_for(self, seconds: float) -> None:
        """Keep the worker's stderr off the terminal for a while. It still goes to the log."""
        self._hidden_until = time.monotonic() + seconds

    def last_errors(self) -> str:
        return "\n".join(self._last)

    def drain(self) -> None:
        """Read the remaining output of a process that has ended, and close its pipes."""
        for pipe in list(self._partial):
            for _ in range(64):  # a child that the worker left behind could write for ever
                if not self._read(pipe):
                    break
            self._close(pipe)

    def _read(self, pipe: IO[bytes]) -> bool:
        try:
            data = os.read(pipe.fileno(), MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close(pipe)
            return False
        self._write_log(data := self._masks[pipe].feed(data))
        *lines, rest = (self._partial[pipe] + data).split(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            lines, rest = [*lines, rest], b""
        self._partial[pipe] = rest
        self._show(pipe, lines)
        return True

    def _close(self, pipe: IO[bytes]) -> None:
        if pipe in self._partial:
            self._write_log(held := self._masks[pipe].feed(b""))
            if rest := self._partial.pop(pipe) + held:
                self._show(pipe, [rest])
            asyncio.get_running_loop().remove_reader(pipe)
            pipe.close()

    def _show(self, pipe: IO[bytes], lines: list[bytes]) -> None:
        if pipe is self._stderr and time.monotonic() < self._hidden_until:
            return
        if pipe is self._stderr:
            self._last.extend(map(_as_text, lines[-LAST_LINES:]))
        was_muted = self._muted
        if self._may_show(sum(len(line) + len(self._name) for line in lines)):
            texts = list(map(_as_text, lines))
        elif was_muted:
            return
        else:
            texts = ["(too much output to show" + (f"; the latest is in {self._log.path})" if self._log else ")")]
        stream = sys.stderr if pipe is self._stderr else sys.stdout
        with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to end the run
            stream.write("".join(f"[{self._name}] {text}\n" for text in texts))
            stream.flush()

    def _may_show(self, size: int) -> bool:
        """A token bucket. Once it is empty, nothing is shown until it has refilled to a quarter."""
        earned = (time.monotonic() - self._allowance_at) * SHOWN_BYTES_PER_SECOND
        self._allowance, self._allowance_at = min(SHOWN_BYTES, self._allowance + earned), time.monotonic()
        self._muted = self._allowance < (SHOWN_BYTES / 4 if self._muted else 0)
        if not self._muted:
            self._allowance -= size
        return not self._muted

    def _write_log(self, data: bytes) -> None:
        if self._log:
            self._log.write(data)


def _as_text(line: bytes) -> str:
    """Decode a line. If it is a progress bar redrawn with carriage returns, keep only its last state."""
    return printable(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
