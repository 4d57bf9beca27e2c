"""libcuda for the simulated card. Device addresses are this process's own, and each call returns a CUresult."""

import contextlib
import ctypes
import itertools
import mmap
from unittest import mock

import torch

from realsys.models.cuda import driver
from support.simulated_cuda.card import Allocation, current, plain_cpu, storage_of

GRANULARITY = 2 << 20
_MAP_NORESERVE = 0x4000
SUCCESS, INVALID_VALUE, OUT_OF_MEMORY = 0, 1, 2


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

    def view(self, source):
        """What `torch.as_tensor` makes of an object with a `__cuda_array_interface__`."""
        (size,), (address, _) = (source.__cuda_array_interface__[key] for key in ("shape", "data"))
        found = next(each for each in self.ranges.values() if 0 <= address - each.address <= each.size - size)
        with plain_cpu():
            tensor = torch.frombuffer(found.pages, dtype=torch.uint8, count=size, offset=address - found.address)
        storage_of(tensor).allocation, storage_of(tensor).owner = Allocation(lambda: found.accessible), source
        return tensor

    def cuGetErrorName(self, status, text):
        text[0] = {INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE", OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY"}[status.value]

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


@contextlib.contextmanager
def patched():
    current.card.driver = fake = Driver(current.card)
    with mock.patch.object(driver, "library", lambda: fake):
        yield
