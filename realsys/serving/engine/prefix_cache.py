"""The prefix cache: full KV blocks, keyed by a hash of all tokens up to the block's end."""

import collections
import hashlib
from array import array
from collections.abc import Iterator

from realsys.serving.engine.kv_cache import BLOCK, KVCache


class PrefixCache:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        # Least recently used first. A block is useless without the earlier blocks of its prefix, so it is evicted
        # before them.
        self._blocks: collections.OrderedDict[bytes, int] = collections.OrderedDict()

    def match(self, salt: str, tokens: tuple[int, ...]) -> list[int]:
        """The blocks that hold the longest cached prefix of `tokens`."""
        blocks = []
        for key in _keys(salt, tokens):
            if key not in self._blocks:
                break
            blocks.append(self._blocks[key])
        return blocks

    def add(self, salt: str, tokens: tuple[int, ...], table: list[int]) -> None:
        for key, block in reversed(list(zip(_keys(salt, tokens), table, strict=False))):
            if key not in self._blocks:
                (self._blocks[key],) = self._cache.share([block])
            self._blocks.move_to_end(key)

    def clear(self) -> None:
        self._cache.release(self._blocks.values())
        self._blocks.clear()

    def evict(self) -> bool:
        """Evict the least recently used block. Returns whether there was one."""
        if not self._blocks:
            return False
        self._cache.release([self._blocks.popitem(last=False)[1]])
        return True


def _keys(salt: str, tokens: tuple[int, ...]) -> Iterator[bytes]:
    key, ids = hashlib.blake2b(salt.encode(errors="backslashreplace"), digest_size=16).digest(), array("i", tokens)
    for end in range(BLOCK, len(ids) + 1, BLOCK):
        yield (key := hashlib.blake2b(key + ids[end - BLOCK : end].tobytes(), digest_size=16).digest())
