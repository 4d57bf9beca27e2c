"""The calling side: one socket to any number of servers, with replies matched by id.

Callers send from their own thread. One reader thread resolves the futures, and fails those whose deadline has passed
or whose connection broke. A broken connection is never resumed, so nothing is ever delivered twice.

Waking a second thread takes as long as the call itself. So one blocking caller at a time reads the socket directly,
while the reader thread stops polling it. That caller resolves its own replies, and hands the others to the reader.
"""

import collections
import contextlib
import itertools
import math
import select
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, Protocol

import zmq

from realsys.control import wire
from realsys.control.channel import Channel, Waiter, WakeupPipe
from realsys.control.errors import MessageError, RemoteError, RequestTimeout, UnknownWorker, WorkerDied, WrongSecret
from realsys.control.security import SECRET_VARIABLE, Secret
from realsys.name_resolve import NameStoreError

_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | _REFUSED
_DEADLINE_GRAIN = 0.01
# Only with epoll can the set of descriptors be changed while the reader thread waits on it.
_CAN_READ_DIRECTLY = hasattr(select, "epoll")

DEFAULT_TIMEOUT = 60.0
UNREACHED = (UnknownWorker, WorkerDied, NameStoreError)  # how looking up a worker's address can fail

Args = Mapping[str, Any] | None
Request = tuple[str, str, str, dict[str, Any]]  # endpoint, worker, command and arguments


class Recipient(Protocol):
    """Receives a call's result or error, once, from any thread. A Future satisfies this protocol."""

    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class EncodedCall:
    """A command with its arguments, encoded once however many workers it goes to."""

    __slots__ = ("command", "frames")

    def __init__(self, command: str, args: dict[str, Any]) -> None:
        self.command, self.frames = command, wire.encode(bytes(wire.ID_BYTES), (command, args))


class _Outcome:
    """A light stand-in for a Future, for a caller that reads directly. A Future is a fifth of a call's cost."""

    __slots__ = ("_client", "_error", "_result", "done")

    def __init__(self, client: "Client") -> None:
        self._client, self.done = client, False
        self._error: BaseException | None = None

    def set_result(self, result: Any) -> None:
        self._result, self.done = result, True
        if threading.get_ident() != self._client._direct_thread:
            self._client._direct_wakeup.wake()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self.set_result(None)

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._result


CallResult = Future[Any] | _Outcome


class _Pending(NamedTuple):
    future: Recipient
    endpoint: str
    worker: str
    command: str
    deadline: float
    timeout: float | None


class Client:
    def __init__(self, secret: Secret, on_broken: Callable[[str], None] = lambda endpoint: None) -> None:
        self._secret, self._on_broken = secret, on_broken
        self._context: zmq.Context = zmq.Context()
        self._wakeup = WakeupPipe()
        self._channel = Channel(self._context, self._wakeup.wake)
        socket = self._channel.socket
        socket.curve_publickey, socket.curve_secretkey = secret.client_keys
        socket.curve_serverkey = secret.server_keys[0]
        socket.handshake_ivl = 0  # no handshake timeout: the calls' deadlines detect a frozen server
        # A huge interval instead of no reconnection, with which libzmq drops replies that came just before a break.
        socket.reconnect_ivl = 1_000_000_000
        self._monitor = socket.get_monitor_socket(_BROKEN)
        self._links: dict[str, bytes] = {}
        self._pending: dict[bytes, _Pending] = {}
        self._ids = itertools.count(1)
        self._next_deadline = math.inf
        self.closed = False
        self._monitor_descriptor = int(self._monitor.getsockopt(zmq.FD))
        self._poll: Any = select.epoll() if _CAN_READ_DIRECTLY else select.poll()
        for source in (self._wakeup.fileno(), self._channel.descriptor, self._monitor_descriptor):
            self._poll.register(source, select.POLLIN)
        self._direct_lock, self._direct_wakeup, self._direct_thread, self._reader_paused = (
            threading.Lock(),
            WakeupPipe(),
            0,
            False,
        )
        self._direct_waiter = Waiter(self._direct_wakeup, self._channel.descriptor)
        self._replies_for_reader: collections.deque[list[bytes]] = collections.deque()
        self._reader = threading.Thread(target=self._read, name="realsys-replies", daemon=True)
        self._reader.start()
        self._reader_id = self._reader.ident

    def call(
        self,
        endpoint: str,
        worker: str,
        command: str,
        args: dict[str, Any],
        timeout: float | None,
        heartbeat: float | None = None,
    ) -> "Future[Any]":
        """Send a request. If this opens the connection, `heartbeat` seconds of silence will count as a broken one."""
        call_id = next(self._ids).to_bytes(wire.ID_BYTES)
        frames = wire.encode(call_id, (command, args))
        future: Future[Any] = Future()
        with self._channel.lock:
            self._resume_reader()  # we may be in a signal handler that has interrupted the direct reader
            self._send(future, endpoint, worker, command, call_id, frames, timeout, heartbeat, True)
        return future

    def post(self, endpoint: str, worker: str, message: EncodedCall, recipient: Recipient, heartbeat: float) -> None:
        """Like `call` with no timeout and no Future, for a caller that keeps thousands of calls in flight."""
        call_id = next(self._ids).to_bytes(wire.ID_BYTES)
        frames = [call_id + message.frames[0][wire.ID_BYTES :], *message.frames[1:]]
        with self._channel.lock:
            self._resume_reader()
            self._send(recipient, endpoint, worker, message.command, call_id, frames, None, heartbeat, True)

    def call_and_wait(self, requests: list[Request], timeout: float | None, heartbeat: float) -> list[CallResult]:
        """Send all the requests, for a caller that will block on the replies. Reads the socket directly if it can."""
        thread, channel = threading.get_ident(), self._channel
        if not _CAN_READ_DIRECTLY or thread == self._reader_id or not self._direct_lock.acquire(False):
            return [self.call(*request, timeout, heartbeat) for request in requests]
        try:
            self._direct_thread, own, messages = thread, {}, []
            for endpoint, worker, command, args in requests:
                call_id = next(self._ids).to_bytes(wire.ID_BYTES)
                own[call_id] = outcome = _Outcome(self)
                messages.append((outcome, endpoint, worker, command, call_id, wire.encode(call_id, (command, args))))
            with channel.lock:
                if not self.closed:
                    self._reader_paused = True
                    self._poll.modify(channel.descriptor, 0)
                for message in messages:
                    self._send(*message, timeout, heartbeat, False)
            for outcome in own.values():
                while not outcome.done:
                    if not self._read_own(own):
                        self._direct_waiter.wait()
            return list(own.values())
        finally:
            with channel.lock:
                # Another caller may have resumed the reader, but our receives since then may have swallowed its
                # wake-up.
                self._reader_paused = True
                self._resume_reader()
            self._direct_lock.release()

    def drop(self, endpoint: str, refused: bool = False) -> None:
        """Close the connection to `endpoint`, and fail the calls that wait on it."""
        with self._channel.lock:
            if self.closed or self._links.pop(endpoint, None) is None:
                return
            self._channel.socket.disconnect(endpoint)
            self._channel.wake_reader_if_readable()
            self._on_broken(endpoint)
            orphans = self._pop_pending(lambda call: call.endpoint == endpoint)
        for call in orphans:
            if refused and not self._secret.proven:  # a server that dies in mid-handshake also looks like a refusal
                message = f"{call.worker} refused the connection: its run's secret differs from the one in "
                fail(
                    call.future, WrongSecret(f"{message}{self._secret.path}. Set {SECRET_VARIABLE} to the right file.")
                )
            else:
                fail(call.future, WorkerDied(f"{call.worker} died or froze before it answered {call.command!r}"))

    def close(self) -> None:
        with self._channel.lock:
            self.closed = True
            self._wakeup.wake()
        if threading.current_thread() is not self._reader:
            self._reader.join(5)

    def _send(
        self,
        future: Recipient,
        endpoint: str,
        worker: str,
        command: str,
        call_id: bytes,
        frames: list[Any],
        timeout: float | None,
        heartbeat: float | None,
        wake_reader: bool,
    ) -> None:
        if self.closed:
            raise WorkerDied(f"{worker} can't be called: the panel is closed")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        link = self._links.get(endpoint) or self._connect(endpoint, heartbeat)
        self._pending[call_id] = _Pending(future, endpoint, worker, command, deadline, timeout)
        self._channel.send(link, frames, wake_reader)
        if deadline < self._next_deadline:
            self._next_deadline = deadline
            self._wakeup.wake()

    def _resume_reader(self) -> None:
        if self._reader_paused and not self.closed:
            self._reader_paused = False
            self._poll.modify(self._channel.descriptor, select.POLLIN)
            self._channel.wake_reader_if_readable()

    def _read_own(self, own: dict[bytes, _Outcome]) -> bool:
        """Read one message, if any. Other callers' replies go to the reader thread, where their callbacks must run."""
        with self._channel.lock:
            if (frames := self._channel.receive()) is None:
                return False
            if (call_id := frames[1][: wire.ID_BYTES]) not in own:
                self._replies_for_reader.append(frames)
                self._wakeup.wake()
                return True
            call = self._pending.pop(call_id, None)
        self._resolve(call, frames)
        return True

    def _connect(self, endpoint: str, heartbeat: float | None) -> bytes:
        socket = self._channel.socket
        link = b"L" + next(self._ids).to_bytes(wire.ID_BYTES)
        # libzmq's own thread answers these heartbeats, so a worker that holds the GIL for minutes still passes.
        socket.heartbeat_ivl = math.ceil((heartbeat or 0) * 1000 / 4)
        socket.heartbeat_timeout = math.ceil((heartbeat or 0) * 1000)
        socket.ipv6 = "[" in endpoint
        socket.connect_rid = link
        socket.connect(endpoint)
        self._links[endpoint] = link
        return link

    def _pop_pending(self, chosen: Callable[[_Pending], bool]) -> list[_Pending]:
        calls = ((key, call) for key, call in self._pending.copy().items() if chosen(call))
        return [call for key, call in calls if self._pending.pop(key, None)]

    def _read(self) -> None:
        ready = {self._monitor_descriptor: select.POLLIN}
        while not self.closed:
            broken = self._broken_endpoints() if self._monitor_descriptor in ready else {}
            self._resolve_replies()  # resolve replies before acting on the breaks, so that a last reply is not lost
            for endpoint, refused in broken.items():
                self.drop(endpoint, refused)
            if time.monotonic() >= self._next_deadline:
                self._expire()
            seconds = max(0, min(self._next_deadline - time.monotonic(), 3600))
            ready = dict(self._poll.poll(seconds if _CAN_READ_DIRECTLY else seconds * 1000))
            if self._wakeup.fileno() in ready:
                self._wakeup.clear()
        self._shut_down()

    def _broken_endpoints(self) -> dict[str, bool]:
        broken: dict[str, bool] = {}
        while self._monitor.poll(0):
            event, endpoint = self._monitor.recv_multipart()
            kind = memoryview(event)[:2].cast("H")[0]
            broken.setdefault(endpoint.decode(), bool(kind & _REFUSED))
        return broken

    def _resolve_replies(self) -> None:
        while True:
            with self._channel.lock:
                if (
                    frames := self._replies_for_reader.popleft()
                    if self._replies_for_reader
                    else self._channel.receive()
                ) is None:
                    return
                call = self._pending.pop(frames[1][: wire.ID_BYTES], None)
            self._resolve(call, frames)

    def _resolve(self, call: _Pending | None, frames: list[bytes]) -> None:
        self._secret.proven = True
        if call is None:
            return  # the call has already timed out
        try:
            ok, result = wire.decode(frames[1:])
            if ok:
                call.future.set_result(result)
            else:
                call.future.set_exception(RemoteError(call.worker, *result))
        except InvalidStateError:
            pass  # the caller has cancelled the future
        except (ValueError, TypeError) as error:
            fail(call.future, MessageError(f"the reply of {call.worker} to {call.command!r} is malformed: {error}"))

    def _expire(self) -> None:
        with self._channel.lock:
            now = time.monotonic()
            late = self._pop_pending(lambda call: call.deadline <= now)
            soonest = min((call.deadline for call in self._pending.values()), default=math.inf)
            self._next_deadline = max(soonest, now + _DEADLINE_GRAIN)
        for call in late:
            fail(
                call.future, RequestTimeout(f"{call.worker} did not answer {call.command!r} within {call.timeout:g} s")
            )

    def _shut_down(self) -> None:
        with self._channel.lock:
            self._channel.socket.disable_monitor()
            self._monitor.close(0)
            self._channel.close()
            self._poll = None
            orphans = self._pop_pending(lambda call: True)
        self._context.term()
        self._wakeup.close()
        for call in orphans:
            fail(call.future, WorkerDied(f"the panel was closed before {call.worker} answered {call.command!r}"))
        with self._direct_lock:
            self._direct_wakeup.close()


def fail(future: Recipient, error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):  # cancelled by its caller
        future.set_exception(error)


def named(args: Args) -> dict[str, Any]:
    if args is not None and not isinstance(args, (dict, Mapping)):
        raise TypeError(f"args is a dict of the command's arguments by name, not {type(args).__name__}")
    return dict(args or {})


def copy_outcome(source: "Future[Any]", target: "Future[Any]") -> None:
    with contextlib.suppress(InvalidStateError):  # cancelled by its caller
        if (error := source.exception()) is None:
            target.set_result(source.result())
        else:
            target.set_exception(error)
