"""What a spawned worker prints: shown under its name, kept in its log, and quoted if it crashes."""

import asyncio
import collections
import contextlib
import os
import sys
import time
from pathlib import Path
from typing import IO

from realsys.errors import printable
from realsys.launch.placement import Running
from realsys.masking import StreamMask, mask

MAX_LINE_BYTES = 1 << 16


class Output:
    def __init__(self, name: str, process: Running, log_dir: Path | None) -> None:
        self._name = name
        self._log = open(log_dir / f"{name.replace('/', '_')}.log", "ab", 0) if log_dir else None  # noqa: SIM115
        self._partial: dict[IO[bytes], bytes] = {process.stdout: b"", process.stderr: b""}
        self._stderr, self._hidden_until = process.stderr, 0.0
        self._last: collections.deque[str] = collections.deque(maxlen=40)
        self._masks = {pipe: StreamMask() for pipe in self._partial}
        for pipe in self._partial:
            os.set_blocking(pipe.fileno(), False)
            asyncio.get_running_loop().add_reader(pipe, self._read, pipe)

    def note(self, text: str) -> None:
        """Add the controller's own line to the log."""
        self._write_log(f"[controller] {mask(text)}\n".encode(errors="replace"))

    def hide_errors_for(self, seconds: float) -> None:
        """They still go to the log."""
        self._hidden_until = time.monotonic() + seconds

    def last_errors(self) -> str:
        return "\n".join(self._last)

    def drain(self) -> None:
        """Take what is left in the pipes of a process that has ended, and close them."""
        for pipe in list(self._partial):
            for _ in range(64):  # a child that the worker left behind could write for ever
                if not self._read(pipe):
                    break
            self._close(pipe)

    def close(self) -> None:
        self.drain()
        if self._log:
            self._log.close()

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
        # Of a progress bar that redraws itself with carriage returns, only the last drawing is shown.
        texts = [printable(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")) for line in lines]
        stream = sys.stderr if pipe is self._stderr else sys.stdout
        if pipe is self._stderr:
            self._last.extend(texts)
        with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to end the run
            stream.write("".join(f"[{self._name}] {text}\n" for text in texts))
            stream.flush()

    def _write_log(self, data: bytes) -> None:
        if self._log:
            with contextlib.suppress(OSError):  # nor is a full disk, here: the run's own files will say so
                self._log.write(data)
