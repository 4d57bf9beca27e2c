"""A delta: the elements in which one chunk of the weights differs from another, in under two bytes each.

For each there is the gap to the changed element before it, and the difference of the bits, which for a float counts
representable values. Both are mostly small, so each byte position is Huffman-coded by itself and the high ones vanish.
"""

import zlib

import numpy as np

# Above this share of changed elements, as in float32, encoding takes longer than sending the saved bytes would.
MAX_CHANGED = 0.25
_GAP = np.dtype("u4")

Delta = tuple[int, list[bytes], list[bytes]]  # the number of changed elements, their gaps, and their differences


def find_delta(old: np.ndarray, new: np.ndarray) -> Delta | None:
    """The delta from `old` to `new`, or None if sending `new` is cheaper.

    Both are unsigned, so differences wrap around.
    """
    changed = old != new
    if np.count_nonzero(changed) > MAX_CHANGED * len(new):
        return None
    indices = np.flatnonzero(changed)
    steps = new[indices] - old[indices]
    zigzag = (steps << 1) ^ -(steps >> (8 * steps.itemsize - 1))  # 0, -1, 1, -2 become 0, 1, 2, 3
    gaps, differences = _pack(np.diff(indices, prepend=0).astype(_GAP)), _pack(zigzag)
    return (len(indices), gaps, differences) if sum(map(len, gaps + differences)) < new.nbytes else None


def apply_delta(chunk: np.ndarray, delta: Delta) -> None:
    """Apply a delta in place. Raises ValueError if it is malformed; only a checksum can show that it is correct."""
    try:
        count, gaps, differences = delta
        if count > len(chunk):
            raise ValueError(f"it has {count} entries, but the chunk has {len(chunk)} elements")
        zigzag = _unpack(differences, count, chunk.dtype)
        chunk[_unpack(gaps, count, _GAP).cumsum(dtype=np.intp)] += (zigzag >> 1) ^ -(zigzag & 1)
    except (ValueError, TypeError, IndexError, zlib.error) as error:
        raise ValueError(f"the delta is malformed: {error}") from None


def _pack(numbers: np.ndarray) -> list[bytes]:
    planes = []
    for plane in np.ascontiguousarray(numbers.view(np.uint8).reshape(-1, numbers.itemsize).T):
        coder = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)  # LZ matching would find nothing
        planes.append(coder.compress(plane.data) + coder.flush() if plane.any() else b"")
    return planes


def _unpack(planes: list[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    numbers = np.zeros((count, dtype.itemsize), np.uint8)
    for position, plane in enumerate(planes):
        if plane:
            numbers[:, position] = np.frombuffer(zlib.decompressobj(-zlib.MAX_WBITS).decompress(plane, count + 1), "u1")
    return numbers.view(dtype).ravel()
