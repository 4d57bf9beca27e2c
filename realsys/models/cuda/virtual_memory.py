"""Device memory that can be given back to the driver and taken again at the same address.

A CUDA graph holds the addresses of the weights and the KV cache, so this is what lets it survive a sleep.
"""

import contextlib
import ctypes
import weakref
from ctypes import c_int, c_size_t, c_uint, c_uint64, pointer

import torch
from torch import Tensor

from realsys.models.cuda import driver
from realsys.models.trial import check_close, passes_trial

_PINNED_ALLOCATION, _ON_DEVICE, _READ_WRITE, _MINIMUM_GRANULARITY, _PORTABLE = 1, 1, 3, 0, 1  # enums of cuda.h


class Location(ctypes.Structure):  # CUmemLocation
    _fields_ = [("type", c_int), ("id", c_int)]


class AllocationProperties(ctypes.Structure):  # CUmemAllocationProp
    _fields_ = [
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", ctypes.c_void_p),
        ("allocFlags", ctypes.c_ubyte * 8),
    ]


class AccessDescription(ctypes.Structure):  # CUmemAccessDesc
    _fields_ = [("location", Location), ("flags", c_int)]


class AddressRange:
    """Reserved device addresses. They are freed, and unmapped first, when the last tensor over them has gone."""

    def __init__(self, size: int, device: torch.device) -> None:
        driver.make_current(device)
        self._device, self._location = device, Location(_ON_DEVICE, device.index)
        self._properties = AllocationProperties(type=_PINNED_ALLOCATION, location=self._location)
        unit, self._address = c_size_t(), c_uint64()
        driver.call(
            "cuMemGetAllocationGranularity", pointer(unit), pointer(self._properties), c_int(_MINIMUM_GRANULARITY)
        )
        self._size = c_size_t(-(-size // unit.value) * unit.value)
        driver.call("cuMemAddressReserve", pointer(self._address), self._size, c_size_t(0), c_uint64(0), c_uint64(0))
        self._mapped = [False]  # a list, so that the finalizer sees its changes
        weakref.finalize(self, _free, driver.library(), self._address, self._size, self._mapped).atexit = False

    def map(self) -> None:
        """Put new memory behind the addresses. Its contents are undefined."""
        driver.make_current(self._device)
        handle, access = c_uint64(), AccessDescription(self._location, _READ_WRITE)
        driver.call("cuMemCreate", pointer(handle), self._size, pointer(self._properties), c_uint64(0))
        try:
            driver.call("cuMemMap", self._address, self._size, c_size_t(0), handle, c_uint64(0))
        finally:
            driver.call("cuMemRelease", handle)  # the mapping keeps the memory until it is unmapped
        self._mapped[0] = True
        driver.call("cuMemSetAccess", self._address, self._size, pointer(access), c_size_t(1))

    def unmap(self) -> None:
        driver.make_current(self._device)
        torch.cuda.synchronize(self._device)  # the driver does not wait for kernels that use the memory
        driver.call("cuMemUnmap", self._address, self._size)
        self._mapped[0] = False

    def tensor(self, size: int) -> Tensor:
        return driver.as_tensor(self._address.value, size, owner=self)


def _free(library: ctypes.CDLL, address: c_uint64, size: c_size_t, mapped: list[bool]) -> None:
    """Errors are ignored: CUDA may have failed or ended already."""
    if mapped[0]:
        library.cuCtxSynchronize()
        library.cuMemUnmap(address, size)
    library.cuMemAddressFree(address, size)


def remapping_works(device: torch.device) -> bool:
    def trial() -> None:
        addresses = AddressRange(1024, device)
        addresses.map()
        numbers = addresses.tensor(1024).view(torch.float32)
        addresses.unmap()
        addresses.map()
        expected = torch.arange(256.0, device=device)
        check_close(numbers.copy_(expected), expected, 0)

    return passes_trial("CUDA's virtual memory", "CUDA graphs are captured again after each sleep", trial)


def pinned_bytes(size: int) -> Tensor:
    """Host memory for fast copies. torch's own pinned allocator would round the size up to a power of two."""
    tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
    address = ctypes.c_void_p(tensor.data_ptr())
    with contextlib.suppress(driver.DriverError):  # over the system's limit, the copies are only slower
        driver.call("cuMemHostRegister_v2", address, c_size_t(size), c_uint(_PORTABLE))
        weakref.finalize(tensor, driver.library().cuMemHostUnregister, address).atexit = False
    return tensor
