"""Sends a prompt to a server that has cached its prefix, as far as the balance of load allows."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

MIN_PREFIX_TOKENS = 256  # a shorter prefix is too cheap to route by
REMEMBERED = 1 << 15  # prefixes, and pairs of a prefix and a cache
# A prefix with more uses, such as a system prompt, will reach every server anyway, so it is worth no imbalance.
COMMON_USES = 16


def prefix_hashes(ids: Sequence[int]) -> list[int]:
    """Hashes of the first 256, 512, 1024, ... tokens. Python hashes a tuple of ints alike in every process."""
    doublings = (len(ids) // MIN_PREFIX_TOKENS).bit_length()
    return [hash(tuple(ids[: MIN_PREFIX_TOKENS << doubling])) for doubling in range(doublings)]


class _PrefixUse(NamedTuple):
    server: Any  # that got the prefix last
    times: int


class PrefixAffinity:
    """Remembers which caches were sent which prefixes. A choice takes a few look-ups for each hash.

    `cache_of` names a server's cache as it is now. New weights or a restart empty a cache, and must change its name.
    """

    def __init__(self, cache_of: Callable[[Any], Hashable]) -> None:
        self._cache_of = cache_of
        # Both are ordered by last use.
        self._uses = collections.OrderedDict[int, _PrefixUse]()
        self._cached = collections.OrderedDict[tuple[int, Hashable], None]()

    def choose(self, prefixes: Sequence[int], balanced: Any, least: int, load_of: Callable[[Any], int | None]) -> Any:
        """`balanced`, unless a server with a longer prefix has at most a quarter more load than the `least` of all.

        `prefixes` are from `prefix_hashes`. `load_of` gives None for a server that can't take the prompt.
        """
        chosen = balanced
        for prefix in reversed(prefixes):
            if self._holds(balanced, prefix):
                break
            if (use := self._uses.get(prefix)) and (load := load_of(use.server)) is not None:
                slack = least // 4 if use.times <= COMMON_USES else 0
                if load <= least + slack and self._holds(use.server, prefix):
                    chosen = use.server
                    break
        for prefix in prefixes:
            times = self._uses[prefix].times if prefix in self._uses else 0
            _remember(self._uses, prefix, _PrefixUse(chosen, times + 1))
            _remember(self._cached, (prefix, self._cache_of(chosen)), None)
        return chosen

    def _holds(self, server: Any, prefix: int) -> bool:
        return (prefix, self._cache_of(server)) in self._cached


def _remember(entries: collections.OrderedDict[Any, Any], key: Hashable, value: Any) -> None:
    entries[key] = value
    entries.move_to_end(key)
    if len(entries) > REMEMBERED:
        entries.popitem(last=False)
