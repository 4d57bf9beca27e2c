"""Rows between processes: msgpack, with the other types that a table's cells can have."""

import asyncio
import datetime
import decimal
import socket
import uuid
from collections.abc import Callable
from typing import Any

import msgpack

_HEADER_BYTES = 4

# A type's index is its msgpack extension code. A datetime is also a date, so it comes first.
_TYPES: list[tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    (datetime.timedelta, lambda x: [x.days, x.seconds, x.microseconds], lambda parts: datetime.timedelta(*parts)),
    (decimal.Decimal, str, decimal.Decimal),
    (uuid.UUID, str, uuid.UUID),
    (int, hex, lambda text: int(text, 16)),  # those beyond 64 bits
]


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_extend, unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass")


def frame(message: Any) -> bytes:
    body = pack(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


async def receive(reader: asyncio.StreamReader) -> Any:
    """The next message, or None once the other side has closed."""
    try:
        return unpack(await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER_BYTES))))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def receive_blocking(channel: socket.socket) -> Any:
    """Like `receive`. It reads only one message, so that an event loop can take the socket over."""

    def exactly(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := channel.recv(min(size - len(data), 1 << 20))):
                raise ConnectionResetError
            data += piece
        return bytes(data)

    try:
        return unpack(exactly(int.from_bytes(exactly(_HEADER_BYTES))))
    except ConnectionError:
        return None


def _extend(value: Any) -> Any:
    for code, (kind, encode, _) in enumerate(_TYPES):
        if isinstance(value, kind):
            return msgpack.ExtType(code, pack(encode(value)))
    if hasattr(value, "tolist"):  # numpy and torch values, which a workflow may have put in
        return value.tolist()
    raise TypeError(f"a value of the type {type(value).__name__} is not data")


def _restore(code: int, data: bytes) -> Any:
    return _TYPES[code][2](unpack(data))
