"""A delta: the elements in which one block of the weights differs from another, in under two bytes each.

For each there is the gap to the changed element before it, and the difference of the bits, which for a float counts
representable values. Both are mostly small, so each byte position is Huffman-coded by itself and the high ones vanish.
"""

import zlib
from collections.abc import Iterable

import numpy as np

# Above this share of changed elements, as in float32, encoding takes longer than sending the saved bytes would.
MAX_CHANGED = 0.25
_GAP = np.dtype("u4")

Delta = tuple[int, list[bytes], list[bytes]]  # the number of changed elements, their gaps, and their differences
NO_CHANGES: Delta = (0, [], [])


def find_delta(pairs: Iterable[tuple[np.ndarray, np.ndarray]], length: int) -> Delta | None:
    """The delta of a block of `length` elements, from its old and new chunks. None if sending the block is cheaper."""
    indices, steps, start, count = [], [], 0, 0
    for old, new in pairs:
        changed = old != new
        count += int(np.count_nonzero(changed))
        if count > MAX_CHANGED * length:
            return None
        found = np.flatnonzero(changed)
        indices.append((found + start).astype(_GAP))
        steps.append(new[found] - old[found])
        start += len(new)
    return encode_delta(np.concatenate(indices), np.concatenate(steps), length)


def encode_delta(indices: np.ndarray, steps: np.ndarray, length: int) -> Delta | None:
    """`steps` are the new bits minus the old ones, wrapping around. None if the block itself is no larger."""
    steps = steps.view(f"u{steps.itemsize}")
    zigzag = (steps << 1) ^ -(steps >> (8 * steps.itemsize - 1))  # 0, -1, 1, -2 become 0, 1, 2, 3
    delta = len(indices), _pack(np.diff(indices.view(_GAP), prepend=_GAP.type(0))), _pack(zigzag)
    return delta if delta_bytes(delta) < length * steps.itemsize else None


def decode_delta(delta: Delta, length: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices, ascending and below `length`, and the signed steps.

    Raises ValueError if the delta is malformed. Only a checksum can show that it is correct.
    """
    try:
        count, gaps, differences = delta
        if count > length:
            raise ValueError(f"it has {count} entries, but the block has {length} elements")
        distances, zigzag = _unpack(gaps, count, _GAP), _unpack(differences, count, np.dtype(f"u{width}"))
        if distances.sum(dtype=np.uint64) >= length:  # on a GPU, an index past the end would end the process
            raise ValueError("it reaches past the block")
    except (ValueError, TypeError, IndexError, zlib.error) as error:
        raise ValueError(f"the delta is malformed: {error}") from None
    return distances.cumsum(dtype=np.int32), ((zigzag >> 1) ^ -(zigzag & 1)).view(f"i{width}")


def delta_bytes(delta: Delta) -> int:
    return sum(map(len, delta[1] + delta[2]))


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
