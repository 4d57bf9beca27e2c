"""Prefix caches: what was computed for earlier sequences, by a hash of all tokens up to each KV block's end."""

import collections
import hashlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from realsys.serving.engine.kv_cache import BLOCK, KVCache, blocks_for
from realsys.serving.engine.state_pool import StatePool

_WORTH_A_SNAPSHOT = 4 * BLOCK  # tokens; a snapshot inside a prompt takes a state, and delays that prompt by a step


class Match(NamedTuple):
    """The cached start of some tokens."""

    length: int
    blocks: list[int]  # the last may be partly filled
    state: int | None = None  # the recurrent state after `length` tokens
    branch: int = 0  # if not 0, a later position at which a snapshot would serve other prompts too


class PrefixCache:
    """For a model whose layers all attend. Any run of full blocks from a sequence's start can be used again."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        # Least recently used first. A block is useless without the earlier blocks of its prefix, so it is evicted
        # before them.
        self._blocks: collections.OrderedDict[bytes, int] = collections.OrderedDict()

    def match(self, salt: str, tokens: tuple[int, ...]) -> Match:
        """The longest cached prefix of `tokens`."""
        blocks = []
        for key in _keys(salt, tokens):
            if key not in self._blocks:
                break
            blocks.append(self._blocks[key])
        return Match(len(blocks) * BLOCK, blocks)

    def add(self, salt: str, tokens: tuple[int, ...], table: list[int], state: int) -> None:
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


class _Snapshot(NamedTuple):
    keys: list[bytes]  # of its full blocks
    blocks: list[int]
    state: int


class SnapshotCache:
    """For a hybrid. Its state can't be rewound, so a sequence can continue only from where a snapshot was taken.

    A snapshot is a state with the KV blocks up to it. It is named by its last full block's key and the tokens after it.
    """

    def __init__(self, cache: KVCache, pool: StatePool) -> None:
        self._cache, self._pool = cache, pool
        self._snapshots = collections.OrderedDict[tuple[bytes, tuple[int, ...]], _Snapshot]()  # the oldest use first
        self._uses = collections.Counter[bytes]()  # for each full block's key, how many snapshots pass through it

    def match(self, salt: str, tokens: tuple[int, ...]) -> Match:
        """The longest prefix of `tokens` that has a snapshot."""
        keys = [_root(salt)]
        for key in _keys(salt, tokens):
            if key not in self._uses:
                break
            keys.append(key)
        common, found = (len(keys) - 1) * BLOCK, Match(0, [])
        for length in range(min(len(tokens), common + BLOCK - 1), 0, -1):
            name = keys[length // BLOCK], tokens[length - length % BLOCK : length]
            if snapshot := self._snapshots.get(name):
                self._snapshots.move_to_end(name)
                found = Match(length, snapshot.blocks, snapshot.state)
                break
        return found._replace(branch=common) if common - found.length >= _WORTH_A_SNAPSHOT else found

    def add(self, salt: str, tokens: tuple[int, ...], table: list[int], state: int) -> None:
        """`state` has seen exactly `tokens`. Neither it nor their keys and values may change afterwards."""
        keys = list(_keys(salt, tokens))
        name = keys[-1] if keys else _root(salt), tokens[len(keys) * BLOCK :]
        if name not in self._snapshots:
            self._pool.share(state)
            self._uses.update(keys)
            self._snapshots[name] = _Snapshot(keys, self._cache.share(table[: blocks_for(len(tokens))]), state)
        self._snapshots.move_to_end(name)

    def clear(self) -> None:
        while self.evict():
            pass

    def evict(self) -> bool:
        """Evict the least recently used snapshot. Returns whether there was one."""
        if not self._snapshots:
            return False
        keys, blocks, state = self._snapshots.popitem(last=False)[1]
        self._cache.release(blocks)
        self._pool.release(state)
        for key in keys:
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key]
        return True


def _root(salt: str) -> bytes:
    return hashlib.blake2b(salt.encode(errors="backslashreplace"), digest_size=16).digest()


def _keys(salt: str, tokens: tuple[int, ...]) -> Iterator[bytes]:
    key, ids = _root(salt), array("q", tokens)
    for end in range(BLOCK, len(ids) + 1, BLOCK):
        yield (key := hashlib.blake2b(key + ids[end - BLOCK : end].tobytes(), digest_size=16).digest())
