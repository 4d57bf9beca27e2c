"""Device memory that another process on this host can read. A handle is 64 plain bytes, so nothing is pickled."""

import ctypes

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


def copy_from_handle(handle: bytes, target: Tensor) -> None:
    """Fill the contiguous `target` from another process's memory, on the current stream, and wait for that.

    The driver makes the copy, since torch has no tensor for memory on a GPU that CUDA_VISIBLE_DEVICES hides.
    """
    source, flags = ctypes.c_uint64(), ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS)
    call("cuIpcOpenMemHandle_v2", ctypes.pointer(source), _Handle.from_buffer_copy(handle), flags)
    try:
        stream = ctypes.c_void_p(torch.cuda.current_stream(target.device).cuda_stream)
        call("cuMemcpyDtoDAsync_v2", ctypes.c_uint64(target.data_ptr()), source, ctypes.c_size_t(target.nbytes), stream)
        mark().synchronize()
    finally:
        # An open mapping would keep a dead exporter's memory from the process that replaces it.
        call("cuIpcCloseMemHandle", source)
