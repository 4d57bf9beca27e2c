"""Calls to the CUDA driver, for what torch has no public interface to."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor


class DriverError(RuntimeError):
    pass


@functools.cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: Any) -> None:
    """Arguments must be ctypes values of the widths in cuda.h: a plain int would be cut to 32 bits."""
    if status := getattr(library(), name)(*args):
        text = ctypes.c_char_p()
        library().cuGetErrorName(ctypes.c_int(status), ctypes.pointer(text))
        raise DriverError(f"{name} failed with {text.value.decode() if text.value else status}")


def make_current(device: torch.device) -> None:
    """Driver calls act on the calling thread's context. A new thread has none until it has used the runtime."""
    torch.cuda.set_device(device)
    torch.cuda.current_stream(device).query()


class _DeviceBytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def as_tensor(address: int, size: int, owner: object = None) -> Tensor:
    """A uint8 view of mapped device memory. `owner` is kept alive for as long as the tensor or a view of it is."""
    return torch.as_tensor(_DeviceBytes(address, size, owner))
