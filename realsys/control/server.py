"""The serving side of calls.

There are two sockets. Ordinary commands queue on one until the worker's own thread takes them. A background thread
answers urgent commands on the other, so that a busy worker can still report its status or be interrupted.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from realsys.addresses import bind_host, url_host
from realsys.control import wire
from realsys.control.channel import Channel, Waiter, WakeupPipe
from realsys.control.errors import MessageError, describe
from realsys.control.security import Secret
from realsys.errors import ConfigError, needs

WATCH, PROGRESS = "_watch", "_progress"
URGENT = frozenset({"ping", "status", "interrupt", WATCH, PROGRESS})
FLUSH_SECONDS = 2.0
HANDSHAKE_SECONDS = 600  # authenticating a client takes the GIL, which a busy worker may hold for minutes


class Address(NamedTuple):
    commands: str
    urgent: str


class IncomingCall:
    """A request that has arrived. It is answered once, from any thread."""

    __slots__ = ("_channel", "_id", "_peer", "args", "command")

    def __init__(self, channel: Channel, peer: bytes, call_id: bytes) -> None:
        self._channel, self._peer, self._id = channel, peer, call_id
        self.command = ""
        self.args: dict[str, Any] = {}

    def reply(self, result: Any) -> None:
        """Send `result`; if it is a Future, send what that resolves to, when it does."""
        if isinstance(result, Future):
            result.add_done_callback(lambda done: self.run(done.result))
            return
        try:
            self._channel.send(self._peer, wire.encode(self._id, (True, result)))
        except MessageError as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self._channel.send(self._peer, wire.encode(self._id, (False, describe(error))))

    def run(self, function: Callable[..., Any], args: dict[str, Any] | None = None) -> None:
        try:
            result = function(**args) if args else function()
        except Exception as error:
            self.fail(error)
        else:
            self.reply(result)


class CommandServer:
    def __init__(self, secret: Secret, interface: str | None = None) -> None:
        self.secret, self.host = secret, bind_host(interface)
        self.wakeup, self._urgent_wakeup = WakeupPipe(), WakeupPipe()
        self._context: zmq.Context = zmq.Context()
        # CURVE alone accepts any client key, so libzmq asks this ZAP authentication socket about each one.
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._commands = Channel(self._context, self.wakeup.wake)
        self._urgent = Channel(self._context, self._urgent_wakeup.wake)
        self.descriptor = self._commands.descriptor
        self._closing = False
        self._thread: threading.Thread | None = None
        try:
            self.address = Address(self._bind(self._commands), self._bind(self._urgent))
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(f"can't listen on {self.host}: {error.strerror}") from None

    def _bind(self, channel: Channel) -> str:
        socket = channel.socket
        socket.curve_publickey, socket.curve_secretkey = self.secret.server_keys
        socket.curve_server = True
        socket.zap_domain = b"realsys"
        socket.ipv6 = ":" in self.host
        socket.backlog = 1024
        socket.handshake_ivl = HANDSHAKE_SECONDS * 1000
        socket.bind(f"tcp://{url_host(self.host)}:0")
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def start(self, answer_urgent: Callable[[IncomingCall], Any]) -> None:
        """Start the thread that authenticates clients and passes urgent commands to `answer_urgent`."""
        self._thread = threading.Thread(target=self._serve, args=(answer_urgent,), name="realsys-urgent", daemon=True)
        self._thread.start()

    def receive(self) -> IncomingCall | None:
        """The next command, if one is waiting. After None, wait on `descriptor` and `wakeup`."""
        return _next_call(self._commands)

    def close(self) -> None:
        self._closing = True
        self._urgent_wakeup.wake()
        if self._thread:
            self._thread.join(FLUSH_SECONDS)
        self._commands.close(FLUSH_SECONDS)
        self._urgent.close(FLUSH_SECONDS)
        self._authenticator.close(0)
        self._context.term()
        self.wakeup.close()
        self._urgent_wakeup.close()

    def _serve(self, answer: Callable[[IncomingCall], Any]) -> None:
        waiter = Waiter(self._urgent_wakeup, self._urgent.descriptor, int(self._authenticator.getsockopt(zmq.FD)))
        client_key = z85.decode(self.secret.client_keys[0])
        while not self._closing:
            while self._authenticator.poll(0):
                version, request, _, _, _, mechanism, *credentials = self._authenticator.recv_multipart()
                known = mechanism == b"CURVE" and credentials == [client_key]
                self._authenticator.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])
            while call := _next_call(self._urgent):
                call.run(functools.partial(answer, call))
            waiter.wait()


def _next_call(channel: Channel) -> IncomingCall | None:
    while frames := channel.receive():
        call = IncomingCall(channel, frames[0], frames[1][: wire.ID_BYTES])
        try:
            match wire.decode(frames[1:]):
                case [str() as command, dict() as args]:
                    call.command, call.args = command, args
                    return call
            raise MessageError("a request is a command's name and a dict of arguments")
        except MessageError as error:
            call.fail(error)
    return None


def check_transport(kind: str) -> None:
    if kind not in ("zmq", "ray", "slurm"):
        raise ConfigError(f"the type of a controller or server must be 'zmq', 'ray' or 'slurm', not {kind!r}")


def make_server(worker_server_type: str, secret_file: str | None = None, interface: str | None = None) -> CommandServer:
    """Bind a worker's sockets, for clients that hold the secret in REALSYS_SECRET_FILE or `secret_file`.

    Calls travel over ZeroMQ under Ray and Slurm too. Under Ray the interface may be "auto": this node's address.
    """
    check_transport(worker_server_type)
    if worker_server_type == "ray" and interface == "auto":
        with needs("ray"):
            from ray.util import get_node_ip_address

        interface = get_node_ip_address()
    return CommandServer(Secret.for_live_run(secret_file), interface)
