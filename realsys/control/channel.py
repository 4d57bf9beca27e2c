"""A ZeroMQ socket that any thread may send on while one thread waits for its messages."""

import contextlib
import os
import select
import threading
from collections.abc import Callable
from typing import Any

import zmq

from realsys.control.wire import MAX_MESSAGE_BYTES

# Plain integers: arithmetic on pyzmq's enums takes longer than the calls that they are passed to.
_EVENTS, _POLLIN, _SNDMORE, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.RCVMORE)
_CURVE_OVERHEAD = 64
_send = zmq.backend.Socket.send  # bypasses pyzmq's Python wrapper, which only adds options for draft sockets


class WakeupPipe:
    """A self-pipe that wakes a thread out of `select`. `wake` is safe from any thread or signal handler."""

    def __init__(self) -> None:
        self._read, self._write = (open(fd, mode, 0) for fd, mode in zip(os.pipe(), ("rb", "wb"), strict=True))  # noqa: SIM115
        os.set_blocking(self._read.fileno(), False)
        os.set_blocking(self._write.fileno(), False)

    def fileno(self) -> int:
        return self._read.fileno()

    def wake(self) -> None:
        with contextlib.suppress(ValueError, OSError):  # closed: there is nobody to wake
            self._write.write(b"!")

    def clear(self) -> None:
        self._read.read(4096)

    def close(self) -> None:
        self._write.close()
        self._read.close()


class Waiter:
    """Blocks until one of the sockets may have a message, or `wakeup.wake` is called."""

    def __init__(self, wakeup: WakeupPipe, *descriptors: int) -> None:
        self._wakeup, self._wakeup_event, self._poll = wakeup, (wakeup.fileno(), select.POLLIN), select.poll()
        for source in (wakeup.fileno(), *descriptors):
            self._poll.register(source, select.POLLIN)

    def wait(self) -> None:
        if self._wakeup_event in self._poll.poll():
            self._wakeup.clear()


class Channel:
    """A ROUTER socket behind a lock.

    ZeroMQ's descriptor is edge-triggered, and any use of the socket may swallow the edge. So the reader receives until
    nothing is left before it waits, and a sender that finds a message waiting calls `wake_reader` to wake the reader.
    """

    def __init__(self, context: zmq.Context, wake_reader: Callable[[], None]) -> None:
        self.socket = context.socket(zmq.ROUTER)
        self.socket.sndhwm = self.socket.rcvhwm = 0  # at a high-water mark, a ROUTER drops messages silently
        self.socket.maxmsgsize = MAX_MESSAGE_BYTES + _CURVE_OVERHEAD
        self.socket.linger = 0
        self.lock = threading.RLock()
        self.descriptor = int(self.socket.getsockopt(zmq.FD))
        self._wake_reader = wake_reader
        self._open = True
        self._awake = False  # whether the reader will check the socket again before it waits

    def send(self, peer: bytes, frames: list[Any], wake_reader: bool = True) -> None:
        """Send one message. `wake_reader` may be false if the caller is about to receive."""
        socket = self.socket
        with self.lock:
            if not self._open:
                return
            try:
                _send(socket, peer, _SNDMORE)
                for frame in frames[:-1]:
                    _send(socket, frame, _SNDMORE, False)
                _send(socket, frames[-1], 0, len(frames) == 1)
            except BaseException:
                socket.send(b"")  # a Ctrl-C between two frames must not join this message to the next
                raise
            if wake_reader and not self._awake:
                self.wake_reader_if_readable()

    def wake_reader_if_readable(self) -> None:
        """Wake the reader thread if a message is waiting. The caller must hold the lock."""
        self._awake = self._open and bool(self.socket.get(_EVENTS) & _POLLIN)
        if self._awake:
            self._wake_reader()

    def receive(self) -> list[bytes] | None:
        """The sender's identity and the frames of the next message, if one is waiting."""
        socket = self.socket
        with self.lock:
            self._awake = self._open and bool(socket.get(_EVENTS) & _POLLIN)
            if not self._awake:
                return None
            try:
                frames = [socket.recv(), socket.recv()]
                while socket.get(_RCVMORE):
                    frames.append(socket.recv())
            except BaseException:
                while socket.get(_RCVMORE):  # discard the rest of this message, or it would be read as the next one
                    socket.recv()
                raise
            return frames

    def close(self, linger: float = 0.0) -> None:
        with self.lock:
            self._open = False
            self.socket.close(int(linger * 1000))
