"""Full blocks of the KV cache, found again by all the tokens up to their end."""

import collections
import hashlib
from array import array
from collections.abc import Iterator

from realsys.serving.engine.kv_cache import BLOCK, KVCache


class PrefixCache:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        # Least recently used first. A block is of no use without those before it, so it stands ahead of them.
        self._blocks: collections.OrderedDict[bytes, int] = collections.OrderedDict()

    def match(self, salt: str, tokens: tuple[int, ...]) -> list[int]:
        """The blocks that hold the longest known beginning of `tokens`."""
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
        """Forget one block, if there is one."""
        if not self._blocks:
            return False
        self._cache.release([self._blocks.popitem(last=False)[1]])
        return True


def _keys(salt: str, tokens: tuple[int, ...]) -> Iterator[bytes]:
    key, ids = hashlib.blake2b(salt.encode(errors="backslashreplace"), digest_size=16).digest(), array("i", tokens)
    for end in range(BLOCK, len(ids) + 1, BLOCK):
        yield (key := hashlib.blake2b(key + ids[end - BLOCK : end].tobytes(), digest_size=16).digest())
