"""libcuda for the simulated card. Device addresses are this process's own, and each call returns a CUresult."""

import contextlib
import ctypes
import itertools
import mmap
import os
import struct
from unittest import mock

import torch

from realsys.models.cuda import driver, streams
from support.simulated_cuda.card import Allocation, current, plain_cpu, storage_of

GRANULARITY = 2 << 20
_MAP_NORESERVE = 0x4000
SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE = 0, 1, 2, 201, 400
_NAMES = {
    INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE",
    OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY",
    INVALID_CONTEXT: b"CUDA_ERROR_INVALID_CONTEXT",
    INVALID_HANDLE: b"CUDA_ERROR_INVALID_HANDLE",
}
_IPC_HANDLE = struct.Struct("3q40x")  # the exporter's process, its descriptor of a memfd, and that file's inode


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Range:
    """Device addresses, and the host pages that stand for them."""

    def __init__(self, pages):
        self.pages, self.address, self.size = pages, address_of(pages), len(pages)
        self.handle, self.accessible = None, False


class Driver:
    def __init__(self, card):
        self.card, self.ranges = card, {}  # by their first address
        self._handles, self._numbers = {}, itertools.count(1)  # each one's size, and how many references it has
        self._files, self.imported = {}, {}  # by address: the memfd of an allocation, and the range of an open handle

    def view(self, source):
        """What `torch.as_tensor` makes of an object with a `__cuda_array_interface__`."""
        (size,), (address, _) = (source.__cuda_array_interface__[key] for key in ("shape", "data"))
        found = next(each for each in self.ranges.values() if 0 <= address - each.address <= each.size - size)
        with plain_cpu():
            tensor = torch.frombuffer(found.pages, dtype=torch.uint8, count=size, offset=address - found.address)
        storage_of(tensor).allocation, storage_of(tensor).owner = Allocation(lambda: found.accessible), source
        return tensor

    def cuGetErrorName(self, status, text):
        text[0] = _NAMES[status.value]

    def cuCtxSynchronize(self, *args):
        return SUCCESS

    cuMemHostRegister_v2 = cuMemHostUnregister = cuCtxSynchronize

    def cuMemGetAllocationGranularity(self, granularity, properties, option):
        granularity[0] = GRANULARITY

    def cuMemAddressReserve(self, address, size, alignment, wanted, flags):
        if size.value % GRANULARITY or not size.value:
            return INVALID_VALUE
        made = Range(mmap.mmap(-1, size.value, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE))
        address[0], self.ranges[made.address] = made.address, made

    def cuMemAddressFree(self, address, size):
        found = self.ranges.pop(address.value)
        return INVALID_VALUE if found.handle or found.size != size.value else SUCCESS

    def cuMemCreate(self, handle, size, properties, flags):
        try:
            self.card.take(size.value)
        except torch.OutOfMemoryError:
            return OUT_OF_MEMORY
        handle[0] = next(self._numbers)
        self._handles[handle[0]] = [size.value, 1]

    def cuMemMap(self, address, size, offset, handle, flags):
        found = self.ranges[address.value]
        if found.handle or not found.size == size.value == self._handles[handle.value][0]:
            return INVALID_VALUE
        found.handle = handle.value
        self._handles[handle.value][1] += 1
        if self.card.numbers and found.size <= 64 << 20:  # new memory holds garbage, here NaN in every float type
            ctypes.memset(found.address, 0xFF, found.size)

    def cuMemSetAccess(self, address, size, access, count):
        self.ranges[address.value].accessible = True

    def cuMemUnmap(self, address, size):
        found = self.ranges[address.value]
        if not found.handle:
            return INVALID_VALUE
        found.pages.madvise(mmap.MADV_DONTNEED)
        self.cuMemRelease(ctypes.c_uint64(found.handle))
        found.handle, found.accessible = None, False

    def cuMemRelease(self, handle):
        self._handles[handle.value][1] -= 1
        if not self._handles[handle.value][1]:
            self.card.give_back(self._handles.pop(handle.value)[0])

    def cuMemAlloc_v2(self, address, size):
        """The memory is a memfd, so that another process can map it."""
        try:
            self.card.take(size.value)
        except torch.OutOfMemoryError:
            return OUT_OF_MEMORY
        os.ftruncate(file := os.memfd_create("simulated-cuda"), size.value)
        made = Range(mmap.mmap(file, size.value))
        if self.card.numbers and made.size <= 64 << 20:
            ctypes.memset(made.address, 0xFF, made.size)
        made.accessible, address[0] = True, made.address
        self.ranges[made.address], self._files[made.address] = made, file

    def cuMemFree_v2(self, address):
        if address.value not in self._files:
            return INVALID_VALUE
        os.close(self._files.pop(address.value))
        found = self.ranges.pop(address.value)
        found.accessible = False
        self.card.give_back(found.size)

    def cuIpcGetMemHandle(self, handle, address):
        if (file := self._files.get(address.value)) is None:  # only the start of what cuMemAlloc gave has a handle
            return INVALID_VALUE
        ctypes.memmove(handle, _IPC_HANDLE.pack(os.getpid(), file, os.fstat(file).st_ino), _IPC_HANDLE.size)

    def cuIpcOpenMemHandle_v2(self, address, handle, flags):
        exporter, number, inode = _IPC_HANDLE.unpack(bytes(handle))
        if flags.value != 1:
            return INVALID_VALUE
        if exporter == os.getpid():
            return INVALID_CONTEXT
        try:
            if os.stat(path := f"/proc/{exporter}/fd/{number}").st_ino != inode:
                return INVALID_HANDLE  # the memory was freed
            with open(path, "r+b") as file:
                made = Range(mmap.mmap(file.fileno(), 0))
        except OSError:
            return INVALID_HANDLE  # or its exporter has ended
        address[0], self.imported[made.address] = made.address, made

    def cuIpcCloseMemHandle(self, address):
        return SUCCESS if self.imported.pop(address.value, None) else INVALID_VALUE

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        """Only from an open handle's memory."""
        if not any(0 <= source.value - each.address <= each.size - size.value for each in self.imported.values()):
            return INVALID_VALUE
        self.card.launches["copy between devices"] += 1
        if self.card.numbers:
            ctypes.memmove(target.value, source.value, size.value)


@contextlib.contextmanager
def patched():
    current.card.driver = fake = Driver(current.card)
    with mock.patch.object(driver, "library", lambda: fake), mock.patch.object(streams, "_streams", {}):
        yield
