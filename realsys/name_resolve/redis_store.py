"""The name store on Redis or Valkey.

A name is the key `realsys:<name>`, holding `<owner>:<value>`. Each change is published on a channel of the key's
name, because keyspace notifications need a server setting that managed services often withhold.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from realsys.name_resolve.store import Entry, NameStore, NameStoreError

PREFIX = "realsys:"
OWNER_CHANNEL = "realsys-owner:"
TIMEOUT_SECONDS = 5.0

# ARGV: owner, value, milliseconds to live or 0, and whose entry may be overwritten: "any", "own" or "none".
_WRITE = """
local old, new = redis.call('GET', KEYS[1]), ARGV[1] .. ':' .. ARGV[2]
if old and ARGV[4] ~= 'any' and (ARGV[4] == 'none' or old:sub(1, #ARGV[1]) ~= ARGV[1]) then return 0 end
redis.call('SET', KEYS[1], new)
if ARGV[3] ~= '0' then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end
if old ~= new then redis.call('PUBLISH', KEYS[1], '') end
return 1
"""
# ARGV: the owner that the entry must have or "", and the name. The owner is told, so that it won't restore the name.
_REMOVE = f"""
local old = redis.call('GET', KEYS[1])
if not old or old:sub(1, #ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
redis.call('PUBLISH', KEYS[1], '')
redis.call('PUBLISH', '{OWNER_CHANNEL}' .. old:match('^[^:]*'), ARGV[2])
return 1
"""
_READ = "return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}"


def without_password(url: str) -> str:
    return re.sub(r"(?<=://).*@|\?.*", "", url)


class RedisStore(NameStore):
    _restore_seconds = 3.0

    def __init__(self, url: str) -> None:
        self._where = without_password(url)
        options = {
            "decode_responses": True,
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
        }
        try:
            self._redis: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options)
            with self._reaching():
                self._redis.ping()
        except (ValueError, TypeError) as error:
            raise NameStoreError(f"{self._where} is not a usable Redis URL: {error}") from None
        super().__init__()

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise NameStoreError(f"the name store at {self._where} can't be used: {error}") from None

    def _run(self, script: str, name: str, *args: object) -> Any:
        with self._reaching():
            return self._redis.eval(script, 1, PREFIX + name, *args)

    def _write(self, name: str, entry: Entry, over: str) -> bool:
        return bool(self._run(_WRITE, name, self._owner, entry.value, math.ceil((entry.ttl or 0) * 1000), over))

    def _put(self, name: str, entry: Entry, replace: bool) -> bool:
        return self._write(name, entry, "any" if replace else "none")

    def _renew(self, name: str, entry: Entry) -> bool:
        return self._write(name, entry, "own")

    def _read(self, name: str) -> tuple[str, float] | None:
        stored, milliseconds = self._run(_READ, name)
        if not stored:
            return None
        return stored.partition(":")[2], math.inf if milliseconds < 0 else (milliseconds + 1) / 1000

    def _remove(self, name: str, only_own: bool) -> bool:
        return bool(self._run(_REMOVE, name, self._owner if only_own else "", name))

    def _scan(self, prefix: str) -> Iterator[tuple[str, str]]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", PREFIX + prefix) + "*"
        with self._reaching():
            keys = list(set(self._redis.scan_iter(pattern, count=1000)))  # SCAN may repeat a key
            values = self._redis.mget(keys) if keys else []
        for key, stored in zip(keys, values, strict=True):
            if stored:
                yield key.removeprefix(PREFIX), stored.partition(":")[2]

    def _changes(self, names: list[str]) -> AbstractContextManager[Callable[[float], object]]:
        return self._subscription([PREFIX + name for name in names])

    def _revocations(self) -> AbstractContextManager[Callable[[float], str | None]]:
        return self._subscription([OWNER_CHANNEL + self._owner])

    @contextlib.contextmanager
    def _subscription(self, channels: list[str]) -> Iterator[Callable[[float], str | None]]:
        def receive(timeout: float) -> str | None:
            try:
                message = subscription.get_message(timeout=min(timeout, 3600))
            except (ValueError, AttributeError) as error:  # what redis-py raises when another thread closes it
                raise NameStoreError(f"the connection to {self._where} was closed") from error
            return str(message["data"]) if message else None

        with self._reaching(), self._redis.pubsub() as subscription:
            subscription.subscribe(*channels)
            # Until Redis has confirmed, a change could fall between the caller's read and its wait.
            for _ in set(channels):
                if receive(TIMEOUT_SECONDS) is None:
                    raise NameStoreError(f"the name store at {self._where} does not answer")
            yield receive

    def _wake_keeper(self) -> None:
        with self._reaching():
            self._redis.publish(OWNER_CHANNEL + self._owner, "")

    def _disconnect(self) -> None:
        self._redis.close()
