"""Carries a reward process's calls to named models to its parent, which makes them.

So the parent knows when the process is waiting, and the process needs neither an address nor a key.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import socket
import threading
from concurrent.futures import Future, InvalidStateError
from typing import Any

from realsys.data.serialization import frame, receive, receive_blocking
from realsys.errors import ConfigError
from realsys.models.named import ModelCallFailed, ModelUnavailable, NamedModels, OnWait


async def answer_model_calls(channel: socket.socket, models: NamedModels, on_wait: OnWait) -> None:
    """The parent's side. It returns when the process ends."""

    def reply(number: int, call: "asyncio.Future[list[Any]]") -> None:
        del running[number]
        on_wait(-1)
        if call.cancelled() or writer.is_closing():
            return
        if error := call.exception():
            writer.write(frame({"id": number, "error": str(error), "down": isinstance(error, ModelUnavailable)}))
        else:
            writer.write(frame({"id": number, "results": call.result()}))

    running: dict[int, asyncio.Future[list[Any]]] = {}
    reader, writer = await asyncio.open_connection(sock=channel)
    try:
        while request := await receive(reader):
            if "call" in request:
                on_wait(+1)
                running[request["id"]] = call = asyncio.wrap_future(models.submit(*request["call"]))
                call.add_done_callback(functools.partial(reply, request["id"]))
            elif request["id"] in running:
                running[request["id"]].cancel()
    finally:
        writer.transport.abort()
        for call in running.values():
            call.cancel()


class ModelCallSender:
    """The reward process's side. `submit` is safe from any thread."""

    def __init__(self, descriptor: int) -> None:
        self._channel, self._pid = socket.socket(fileno=descriptor), os.getpid()
        self._channel.set_inheritable(False)
        self._lock, self._ids = threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[list[Any]]] = {}

    def submit(self, *call: Any) -> "Future[list[Any]]":
        if os.getpid() != self._pid:
            raise ConfigError("`models` works in a reward's own process and its threads, not in a child of it")
        with self._lock:
            number = next(self._ids)
            if number == 0:  # only now, since a thread is a hazard to rewards that fork
                threading.Thread(target=self._read_replies, daemon=True).start()
        message = frame({"id": number, "call": call})
        future = self._waiting[number] = Future()
        future.add_done_callback(functools.partial(self._ended, number))
        self._send(message)
        return future

    def _send(self, message: bytes) -> None:
        with self._lock:
            self._channel.sendall(message)

    def _ended(self, number: int, future: "Future[list[Any]]") -> None:
        del self._waiting[number]
        if future.cancelled():
            self._send(frame({"id": number}))

    def _read_replies(self) -> None:
        while reply := receive_blocking(self._channel):
            with contextlib.suppress(KeyError, InvalidStateError):  # the call was cancelled
                future = self._waiting[reply["id"]]
                if "error" in reply:
                    future.set_exception((ModelUnavailable if reply["down"] else ModelCallFailed)(reply["error"]))
                else:
                    future.set_result(reply["results"])
