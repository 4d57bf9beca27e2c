"""A block's two digests: one for bytes in the host's memory, and one that a GPU computes in place."""

import torch
import xxhash
from torch import Tensor

from realsys.models.cuda.transfer import Download

Checksum = xxhash.xxh3_128

ROW_BYTES = 16 << 10
_ROW_WORDS = ROW_BYTES // 4


class DeviceBlock:
    """Room on a device for a block of up to `size` bytes, in which it is put together and digested."""

    def __init__(self, size: int, device: torch.device) -> None:
        rows = -(-size // ROW_BYTES)
        self.data = torch.empty(rows * ROW_BYTES, dtype=torch.uint8, device=device)
        self._column_keys, self._row_keys = _odd_keys(_ROW_WORDS + rows, device).split([_ROW_WORDS, rows])

    def digest(self, size: int) -> Tensor:
        """The digest of the first `size` bytes, as an int64 that stays on the device. It zeroes the rest of their row.

        It is a multilinear hash: the sum, modulo 2**64, of each 32-bit word times an odd key of its row and one of its
        column. A change within one word always shows, and any other is missed about once in 2**32 at worst. With 64-bit
        words, two flipped top bits would always cancel. Integer sums are exact in any order, so all devices agree.
        """
        if padding := -size % ROW_BYTES:
            self.data[size : size + padding].zero_()
        rows = self.data[: size + padding].view(torch.int32).view(-1, _ROW_WORDS)
        return ((rows * self._column_keys).sum(1) * self._row_keys[: len(rows)]).sum()


def download_digests(digests: list[Tensor]) -> list[bytes]:
    """This waits for the work that the current stream has queued."""
    numbers = Download(torch.stack(digests)).wait().tolist() if digests else []
    return [number.to_bytes(8, "little", signed=True) for number in numbers]


def _odd_keys(count: int, device: torch.device) -> Tensor:
    """SplitMix64's sequence in int64, whose products wrap around. torch's generators differ between devices."""
    keys = torch.arange(1, count + 1, device=device) * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        shifted = (keys >> shift) & ((1 << (64 - shift)) - 1)  # the mask removes the copies of the sign bit
        keys = (keys ^ shifted) * _signed(factor)
    return keys | 1


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)
