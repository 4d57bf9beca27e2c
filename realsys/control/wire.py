"""The wire format.

A message's first frame is an 8-byte call id and a msgpack value: `[command, arguments]` in a request, `[ok, result]`
in a reply. Each array or tensor in the value is an extension `[dtype, shape]`, whose bytes are the next raw frame.
Nothing that is decoded names code to run.
"""

import enum
import math
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import msgpack

from realsys.control.errors import MessageError

MAX_MESSAGE_BYTES = 256 << 20
ID_BYTES = 8
_NUMPY, _TORCH = 1, 2
_NUMPY_KINDS = "biufcSUMm"  # plain bytes; object arrays hold pointers
_SMALL_BYTES = 1 << 16


class _Encoder(threading.local):
    """One packer for each thread, because making a packer costs more than packing a small call."""

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self.packer = msgpack.Packer(default=self.convert)

    def convert(self, value: Any) -> Any:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
            self.frames.append(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
            return msgpack.ExtType(_TORCH, msgpack.packb([str(value.dtype).removeprefix("torch."), value.shape]))
        if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in _NUMPY_KINDS:
            self.frames.append(value.tobytes())
            return msgpack.ExtType(_NUMPY, msgpack.packb([value.dtype.str, value.shape]))
        if numpy and isinstance(value, numpy.generic):
            return value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, enum.Enum):
            return value.value
        if hasattr(value, "model_dump"):
            return value.model_dump(mode="json", by_alias=True)
        if isinstance(value, int):
            raise OverflowError("integers have at most 64 bits")
        raise TypeError(f"its type is {type(value).__name__}; use numbers, text, bytes, lists, dicts or numeric arrays")


_encoder = _Encoder()


def encode(call_id: bytes, value: Any) -> list[Any]:
    """The frames of a message. They are copies, so the sender may change its arrays at once."""
    frames = _encoder.frames
    try:
        body = _encoder.packer.pack(value)
        message = [call_id + body, *frames]
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise MessageError(f"a value can't be sent: {error}") from None
    finally:
        frames.clear()
    if len(body) > _SMALL_BYTES:
        _encoder.packer = msgpack.Packer(default=_encoder.convert)  # a packer never shrinks its buffer
    if len(message) > 1 or len(body) > _SMALL_BYTES:
        _check_size(message)
    return message


def decode(frames: list[bytes]) -> Any:
    """The value of a message, whose id is `frames[0][:ID_BYTES]`. Raises MessageError if it is malformed."""
    if len(frames) > 1 or len(frames[0]) > _SMALL_BYTES:
        _check_size(frames)
    raw = iter(frames[1:])
    try:
        value = msgpack.unpackb(
            frames[0][ID_BYTES:], ext_hook=lambda code, data: _array(code, data, raw), strict_map_key=False
        )
    except Exception as error:  # msgpack, numpy and torch each have several ways to refuse
        raise MessageError(f"a message can't be read: {error!r}") from None
    if next(raw, None) is not None:
        raise MessageError("a message can't be read: it has more frames than arrays")
    return value


def _check_size(frames: list[Any]) -> None:
    if (size := sum(map(len, frames))) > MAX_MESSAGE_BYTES:
        raise MessageError(f"a message of {size:,} bytes is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")


def _array(code: int, header: bytes, raw: Iterator[bytes]) -> Any:
    name, shape = msgpack.unpackb(header)
    data = bytearray(next(raw))  # writable and aligned
    if not isinstance(name, str) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("an array's header is malformed")
    if code == _NUMPY:
        import numpy

        if numpy.dtype(name).kind in _NUMPY_KINDS:
            return numpy.frombuffer(data, name).reshape(shape)
    if code == _TORCH:
        import torch

        dtype = vars(torch).get(name)
        if (
            isinstance(dtype, torch.dtype)
            and not name.startswith("q")
            and len(data) == math.prod(shape) * dtype.itemsize
        ):
            return torch.frombuffer(data, dtype=dtype).reshape(shape) if data else torch.empty(shape, dtype=dtype)
    raise ValueError(f"extension {code} with dtype {name!r} and {len(data)} bytes is not a valid array")
