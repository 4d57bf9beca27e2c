"""An NCCL communicator of its own, for groups with other programs.

vLLM calls NCCL directly, so no torch process group can meet it. And torch's watchdog ends the process when a peer is
lost, whereas this communicator aborts itself and raises.
"""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from realsys.models.cuda.driver import make_current

UNIQUE_ID_BYTES = 128
_IN_PROGRESS, _UINT8, _FLOAT32, _SUM = 7, 1, 7, 0  # from nccl.h
_POLL_SECONDS = (1e-4, 1e-2)  # NCCL has no event for a lost peer. The pause grows with the time waited so far


class NcclError(RuntimeError):
    pass


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as of 2.14. Later releases use their defaults for the fields that they have added."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    )


@functools.cache
def library() -> Any:
    """The copy that torch has loaded."""
    nccl = ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2")
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    return nccl


def unique_id() -> bytes:
    """The id of a new communicator. This process then listens for its ranks, on NCCL_SOCKET_IFNAME."""
    _call("ncclGetUniqueId", ctypes.pointer(made := _UniqueId()))
    return bytes(made)


class Communicator:
    """For one thread. Each call ends within its `seconds`, or soon after another thread sets `cancelled`.

    After a call has raised NcclError, the communicator is closed.
    """

    def __init__(self, device: torch.device, cancelled: threading.Event | None = None) -> None:
        self._device, self._cancelled, self._handle = device, cancelled or threading.Event(), ctypes.c_void_p()
        self._stream = torch.cuda.Stream(device, priority=-1)  # of its own, so that a lost peer holds up nothing else

    def join(self, unique_id: bytes, rank: int, size: int, seconds: float) -> None:
        """Wait for all ranks. A blocking communicator could not be aborted meanwhile."""
        make_current(self._device)
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21400, blocking=0)
        group = ctypes.c_int(size), _UniqueId.from_buffer_copy(unique_id), ctypes.c_int(rank)
        self._run("ncclCommInitRankConfig", (ctypes.pointer(self._handle), *group, ctypes.pointer(config)), seconds)

    def warm_up(self, seconds: float) -> None:
        """Sum one float over all ranks, as vLLM does once it has joined."""
        address = ctypes.c_void_p((number := torch.empty(1, dtype=torch.float32, device=self._device)).data_ptr())
        operation = ctypes.c_size_t(len(number)), ctypes.c_int(_FLOAT32), ctypes.c_int(_SUM)
        torch.cuda.current_stream(self._device).synchronize()  # queued work may still use that memory
        self._collective("ncclAllReduce", (address, address, *operation), seconds)

    def broadcast(self, tensor: Tensor, root: int, seconds: float) -> None:
        """The tensor must be contiguous, and no queued work may still use it."""
        address = ctypes.c_void_p(tensor.data_ptr())
        operation = ctypes.c_size_t(tensor.nbytes), ctypes.c_int(_UINT8), ctypes.c_int(root)
        self._collective("ncclBroadcast", (address, address, *operation), seconds)

    def close(self) -> None:
        """Abort, since destroying a communicator may wait for its peers."""
        if self._handle:
            handle, self._handle = self._handle, ctypes.c_void_p()
            library().ncclCommAbort(handle)

    def _collective(self, name: str, args: tuple[Any, ...], seconds: float) -> None:
        if not self._handle:
            raise NcclError("the communicator is closed")
        make_current(self._device)
        self._run(name, (*args, self._handle, ctypes.c_void_p(self._stream.cuda_stream)), seconds, self._stream.query)

    def _run(
        self, name: str, args: tuple[Any, ...], seconds: float, is_done: Callable[[], bool] = lambda: True
    ) -> None:
        """A kernel is on the stream only once the communicator is no longer in progress."""
        started, status = time.monotonic(), ctypes.c_int()
        try:
            _call(name, *args)
            while True:
                _call("ncclCommGetAsyncError", self._handle, ctypes.pointer(status))
                if _check(name, status.value) != _IN_PROGRESS and is_done():
                    return
                if (waited := time.monotonic() - started) > seconds:
                    raise NcclError(f"{name} did not end in {seconds:.0f} s")
                if self._cancelled.wait(min(max(waited / 50, _POLL_SECONDS[0]), _POLL_SECONDS[1])):
                    raise NcclError(f"{name} was cancelled")
        except NcclError:
            self.close()
            raise


def _call(name: str, *args: Any) -> None:
    _check(name, getattr(library(), name)(*args))


def _check(name: str, status: int) -> int:
    if status not in (0, _IN_PROGRESS):
        raise NcclError(f"{name} failed: {library().ncclGetErrorString(ctypes.c_int(status)).decode()}")
    return status
