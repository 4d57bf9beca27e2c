"""Device memory that another process on this host can read. A handle is 64 plain bytes, so nothing is pickled."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from realsys.models.cuda.driver import as_tensor, call, make_current
from realsys.models.cuda.streams import mark

_BLOCK_BYTES = 2 << 20  # the driver shares whole blocks, and packs smaller allocations into one
_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class ExportedMemory:
    """GPU memory with an IPC handle. It bypasses torch's allocator, whose expandable segments have no IPC handles."""

    def __init__(self, size: int, device: torch.device) -> None:
        make_current(device)
        self._device, self._address, handle = device, ctypes.c_uint64(), _Handle()
        call("cuMemAlloc_v2", ctypes.pointer(self._address), ctypes.c_size_t(size + -size % _BLOCK_BYTES))
        try:
            call("cuIpcGetMemHandle", ctypes.pointer(handle), self._address)
            self.handle, self.tensor = bytes(handle), as_tensor(self._address.value, size).zero_()
        except Exception:
            self.free()
            raise

    def free(self) -> None:
        """`tensor` and its views must not be used afterwards, and no other process may be copying."""
        make_current(self._device)
        call("cuMemFree_v2", self._address)


@contextlib.contextmanager
def open_handle(handle: bytes) -> Iterator[Callable[[Tensor, int], None]]:
    """Map another process's memory. Yields a function that fills a contiguous tensor from an offset in it.

    The copies are queued on the current stream, and the block's end waits for them. The driver makes them, since torch
    has no tensor for memory on a GPU that CUDA_VISIBLE_DEVICES hides.
    """
    source, flags = ctypes.c_uint64(), ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS)
    call("cuIpcOpenMemHandle_v2", ctypes.pointer(source), _Handle.from_buffer_copy(handle), flags)

    def copy(target: Tensor, offset: int) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream(target.device).cuda_stream)
        addresses = ctypes.c_uint64(target.data_ptr()), ctypes.c_uint64(source.value + offset)
        call("cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(target.nbytes), stream)

    try:
        yield copy
    finally:
        # An open mapping would keep a dead exporter's memory from the process that replaces it.
        mark().synchronize()
        call("cuIpcCloseMemHandle", source)
