"""A stdout and stderr whose writes never fail and never block, even if their reader stalls or exits."""

import collections
import contextlib
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Iterator
from typing import Any

from realsys.masking import StreamMask, mask_bytes

MAX_QUEUED_BYTES = 8 << 20
CHUNK_BYTES = 4096  # small, so that a slow reader is seen to make progress
HANDOVER_SECONDS = 0.05  # how long a write waits for a reader that has kept up so far
LAST_OUTPUT_SECONDS = 2.0  # how long an exiting command waits for a stalled reader


class QueuedWriter:
    """A thread writes to a copy of `descriptor`. When its queue is full, the oldest output is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._pid = os.dup(descriptor), os.getpid()
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._queue: collections.deque[bytes] = collections.deque()
        self._queued = self._dropped = self._written = 0  # in bytes; `_queued` includes the chunk that is being written
        self._changed, self._closed = threading.Condition(), False
        threading.Thread(target=self._write_queued, name="realsys-output", daemon=True).start()

    def put(self, data: bytes) -> None:
        if self._is_file or os.getpid() != self._pid:  # a file has no reader to wait for, and a fork has no thread
            return _write_all(self.descriptor, data)
        with self._changed:
            kept_up = not self._queued
            self._queue.extend(data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
            self._queued += len(data)
            while self._queued > MAX_QUEUED_BYTES:
                size = len(self._queue.popleft())
                self._queued, self._dropped = self._queued - size, self._dropped + size
            self._changed.notify_all()
            if kept_up:
                self._changed.wait_for(lambda: not self._queued, HANDOVER_SECONDS)

    def close(self, stall_timeout: float | None) -> None:
        """Wait for the queue to be written. Stop once nothing has been read for `stall_timeout` seconds."""
        with self._changed:
            self._closed, written = True, -1
            self._changed.notify_all()
            while self._queued and self._written > written:
                written = self._written
                self._changed.wait_for(lambda: not self._queued, stall_timeout)

    def _write_queued(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return os.close(self.descriptor)
                chunk, dropped, self._dropped = self._queue.popleft(), self._dropped, 0
            note = f"\n[{dropped:,} bytes of output were dropped while nothing read them]\n" if dropped else ""
            _write_all(self.descriptor, note.encode() + chunk)
            with self._changed:
                self._queued, self._written = self._queued - len(chunk), self._written + len(chunk)
                self._changed.notify_all()


class _Stream(io.RawIOBase):
    """Replaces stdout or stderr. A logging handler may still hold this stream after its writer has been closed."""

    def __init__(self, descriptor: int, writer: QueuedWriter) -> None:
        self._descriptor, self.name = descriptor, descriptor
        self.writer: QueuedWriter | None = writer

    def write(self, data: Any) -> int:
        masked = mask_bytes(bytes(data))
        if self.writer:
            self.writer.put(masked)
        else:
            _write_all(self._descriptor, masked)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


@contextlib.contextmanager
def guarded_streams(
    stall_timeout: float | None = LAST_OUTPUT_SECONDS, children: bool = True, any_target: bool = False
) -> Iterator[None]:
    """Route stdout and stderr through QueuedWriters. With `stall_timeout=None`, exiting waits for the reader.

    With `children`, what child processes write to an inherited pipe is routed too. So is a C library's output just
    before a crash, which is then lost. With `any_target`, children's output to a terminal or a file is routed as well,
    to mask secrets in it. A stream that the surrounding program has replaced, as a notebook does, is left alone.
    """
    with contextlib.ExitStack() as open_writers, contextlib.ExitStack() as routes:
        writers: dict[tuple[int, int], QueuedWriter] = {}  # one for both streams after 2>&1, which keeps their order
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            if getattr(sys, name) is None:  # closed from the start, as by >&-
                setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
            if (original := getattr(sys, name)) is not getattr(sys, f"__{name}__"):
                continue
            with contextlib.suppress(OSError):
                original.flush()
            found = os.fstat(descriptor)
            if (key := (found.st_dev, found.st_ino)) not in writers:
                writers[key] = QueuedWriter(descriptor)
                open_writers.callback(writers[key].close, stall_timeout)
            if any_target or (children and not stat.S_ISREG(found.st_mode) and not os.isatty(descriptor)):
                routes.enter_context(_captured(descriptor, writers[key]))
            raw = _Stream(descriptor, writers[key])
            routes.callback(setattr, raw, "writer", None)
            routes.callback(setattr, sys, name, original)
            setattr(sys, name, io.TextIOWrapper(raw, original.encoding, "backslashreplace", write_through=True))
        yield


@contextlib.contextmanager
def _captured(descriptor: int, writer: QueuedWriter) -> Iterator[None]:
    """Redirect the descriptor into a pipe of ours, to capture what child processes and C libraries write to it."""
    reading, writing = os.pipe()
    os.dup2(writing, descriptor)
    os.close(writing)
    restored = threading.Event()

    def forward() -> None:
        masking, chunk = StreamMask(), None
        with open(reading, "rb", 0) as pipe:
            while chunk != b"":
                data = masking.feed(chunk := pipe.read(1 << 16))
                if restored.is_set():  # from a child that is still running
                    _write_all(descriptor, data)
                else:
                    writer.put(data)

    thread = threading.Thread(target=forward, name="realsys-capture", daemon=True)
    thread.start()
    try:
        yield
    finally:
        os.dup2(writer.descriptor, descriptor)
        thread.join(10 * HANDOVER_SECONDS)
        restored.set()


def _write_all(descriptor: int, data: bytes) -> None:
    """Output that can't be written, to a closed pipe, a lost terminal or a full disk, is dropped."""
    with contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:  # another process has made the shared pipe non-blocking
                select.select([], [descriptor], [])
