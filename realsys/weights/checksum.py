"""A version's two checksums: one for bytes that pass through the host, and one that a GPU computes in place."""

import torch
import xxhash
from torch import Tensor

from realsys.models.cuda.transfer import Download

Checksum = xxhash.xxh3_128  # of the header and every chunk

ROW_BYTES = 16 << 10
_ROW_WORDS = ROW_BYTES // 4
_ROWS_AT_ONCE = 2048  # 32 MiB, whose products take 64 MiB


def device_checksum(header: bytes, flat: Tensor) -> str:
    """The checksum of `header` and of `flat`, a uint8 buffer of whole rows. Only 8 bytes leave the GPU.

    It is a multilinear hash: the sum, modulo 2**64, of each 32-bit word times an odd key of its row and one of its
    column. A change within one word always shows, and any other is missed about once in 2**32 at worst. With 64-bit
    words, two flipped top bits would always cancel. Integer sums are exact in any order, so all devices agree.
    """
    rows = flat.view(torch.int32).view(-1, _ROW_WORDS)
    keys = _odd_keys(_ROW_WORDS + len(rows), flat.device)
    column_keys, row_keys = keys[:_ROW_WORDS], keys[_ROW_WORDS:]
    sums = torch.cat([(part * column_keys).sum(1) for part in rows.split(_ROWS_AT_ONCE)])
    total = int(Download((sums * row_keys).sum()).wait())
    return Checksum(header + total.to_bytes(8, "little", signed=True)).hexdigest()


def _odd_keys(count: int, device: torch.device) -> Tensor:
    """SplitMix64's sequence in int64, whose products wrap around. torch's generators differ between devices."""
    keys = torch.arange(1, count + 1, device=device) * _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        shifted = (keys >> shift) & ((1 << (64 - shift)) - 1)  # the mask removes the copies of the sign bit
        keys = (keys ^ shifted) * _signed(factor)
    return keys | 1


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)
