"""The name store on Redis or Valkey.

A name is the key `realsys:<name>`, holding `<owner>:<value>`. Each change is published on a channel of the key's
name, because keyspace notifications need a server setting that managed services often withhold.
"""

import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from realsys.name_resolve.store import TICK_SECONDS, NameEntry, NameStore, NameStoreError

PREFIX = "realsys:"
# Plus an owner's id: its channel, and the set of its names that others deleted or replaced.
OWNER_PREFIX = "realsys-owner:"
REVOCATION_SECONDS = 24 * 3600
TIMEOUT_SECONDS = 5.0
MAX_CONNECTIONS = 8  # two are for subscriptions; all threads share the rest

# Every script's ARGV starts with the caller's id and the name. An owner restores its names when they go missing.
# So a name that another process deletes or replaces is kept in the owner's revoked set until the owner sees it.
_COMMON = f"""
local me, name, old = ARGV[1], ARGV[2], redis.call('GET', KEYS[1])
local holder = old and old:match('^[^:]*')
local function revoke()
    if not holder or holder == me then return end
    redis.call('SADD', '{OWNER_PREFIX}' .. holder, name)
    redis.call('EXPIRE', '{OWNER_PREFIX}' .. holder, {REVOCATION_SECONDS})
    redis.call('PUBLISH', '{OWNER_PREFIX}' .. holder, name)
end
"""
# Further ARGV: the value, milliseconds to live or 0, and whose entry may be overwritten: "any", "own" or "none".
_WRITE = f"""{_COMMON}
local new, over = me .. ':' .. ARGV[3], ARGV[5]
if old and over == 'none' then return 0 end
local revoked = redis.call('SREM', '{OWNER_PREFIX}' .. me, name) == 1
if over == 'own' and (revoked or (old and holder ~= me)) then return 0 end
revoke()
redis.call('SET', KEYS[1], new)
if ARGV[4] ~= '0' then redis.call('PEXPIRE', KEYS[1], ARGV[4]) end
if old ~= new then redis.call('PUBLISH', KEYS[1], '') end
return 1
"""
# Further ARGV: whose entry may be removed, "any" or "own".
_REMOVE = f"""{_COMMON}
if not old or (ARGV[3] == 'own' and holder ~= me) then return 0 end
revoke()
redis.call('DEL', KEYS[1])
redis.call('PUBLISH', KEYS[1], '')
return 1
"""
_READ = "return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}"


class _ChangeSubscription:
    """One subscription to the changes of all names, which a store's watches share."""

    def __init__(self) -> None:
        self.watches: dict[threading.Event, set[str]] = {}  # each watch's wake-up event, and its channels
        self.settled = threading.Event()  # set once Redis has confirmed, or there is an error
        self.error: str | None = None


class RedisStore(NameStore):
    _restore_seconds = 3.0

    def __init__(self, url: str) -> None:
        options = {
            "decode_responses": True,
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
        }
        try:
            pool = redis.BlockingConnectionPool.from_url(
                url, max_connections=MAX_CONNECTIONS, timeout=TIMEOUT_SECONDS, retry=Retry(NoBackoff(), 0), **options
            )
            self._redis: Any = redis.Redis.from_pool(pool)
            # Errors never show the URL or the URL parser's message, since both may hold the password.
            target = self._redis.connection_pool.connection_kwargs
            self._where = target.get("path") or f"{target.get('host', 'localhost')}:{target.get('port', 6379)}"
            with self._translating_errors():
                self._redis.ping()
        except (ValueError, TypeError):
            raise NameStoreError(
                "the name store's URL is malformed or has an unknown option; percent-encode a password's punctuation"
            ) from None
        self._change_subscription: _ChangeSubscription | None = None
        self._subscription_lock = threading.Lock()
        super().__init__()

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise NameStoreError(f"the name store at {self._where} can't be used: {error}") from None

    def _run(self, script: str, name: str, *args: object) -> Any:
        with self._translating_errors():
            return self._redis.eval(script, 1, PREFIX + name, self._owner, name, *args)

    def _write(self, name: str, entry: NameEntry, over: str) -> bool:
        return bool(self._run(_WRITE, name, entry.value, math.ceil((entry.ttl or 0) * 1000), over))

    def _put(self, name: str, entry: NameEntry, replace: bool) -> bool:
        return self._write(name, entry, "any" if replace else "none")

    def _renew(self, name: str, entry: NameEntry) -> bool:
        return self._write(name, entry, "own")

    def _read(self, name: str) -> tuple[str, float] | None:
        stored, milliseconds = self._run(_READ, name)
        if not stored:
            return None
        return stored.partition(":")[2], math.inf if milliseconds < 0 else (milliseconds + 1) / 1000

    def _remove(self, name: str, only_own: bool) -> bool:
        return bool(self._run(_REMOVE, name, "own" if only_own else "any"))

    def _scan(self, prefix: str) -> Iterator[tuple[str, str]]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", PREFIX + prefix) + "*"
        with self._translating_errors():
            keys = list(set(self._redis.scan_iter(pattern, count=1000)))  # SCAN may repeat a key
            values = self._redis.mget(keys) if keys else []
        for key, stored in zip(keys, values, strict=True):
            if stored:
                yield key.removeprefix(PREFIX), stored.partition(":")[2]

    @contextlib.contextmanager
    def _changes(self, names: list[str]) -> Iterator[Callable[[float], object]]:
        changed = threading.Event()
        with self._subscription_lock:
            if self._change_subscription is None:
                self._change_subscription = _ChangeSubscription()
                threading.Thread(
                    target=self._dispatch_changes, args=[self._change_subscription], name="realsys-changes", daemon=True
                ).start()
            shared = self._change_subscription
            shared.watches[changed] = {PREFIX + name for name in names}

        def wait(timeout: float) -> None:
            if not shared.error:
                changed.wait(min(timeout, 3600))
                changed.clear()
            if shared.error:
                raise NameStoreError(shared.error)

        try:
            shared.settled.wait()  # the subscription has its own deadlines
            wait(0)
            yield wait
        finally:
            with self._subscription_lock:
                del shared.watches[changed]

    def _dispatch_changes(self, shared: "_ChangeSubscription") -> None:
        """Wake the watches of each name that changes, until no watch is left or the connection breaks."""
        try:
            # Redis allows a pattern only if the ACL has that very pattern, and the manual's is `&realsys*`.
            with self._subscription("realsys*", "channel") as receive:
                shared.settled.set()
                while True:
                    channel = receive(TICK_SECONDS)
                    self._check_open()
                    with self._subscription_lock:
                        if not shared.watches:
                            self._change_subscription = None
                            return
                        for changed, channels in shared.watches.items():
                            if channel in channels:
                                changed.set()
        except Exception as error:  # redis-py may raise anything when another thread closes the client
            with self._subscription_lock:
                self._change_subscription, shared.error = None, str(error) or repr(error)
                for waiting in (shared.settled, *shared.watches):
                    waiting.set()

    def _revocations(self) -> AbstractContextManager[Callable[[float], str | None]]:
        return self._subscription(OWNER_PREFIX + self._owner, "data")

    @contextlib.contextmanager
    def _subscription(self, pattern: str, field: str) -> Iterator[Callable[[float], str | None]]:
        """Yields a function that waits for a message on a channel that matches `pattern`, and returns its `field`."""

        def receive(timeout: float) -> str | None:
            try:
                message = subscription.get_message(timeout=min(timeout, 3600))
            except (ValueError, AttributeError) as error:  # what redis-py raises when another thread closes it
                raise NameStoreError(f"the connection to {self._where} was closed") from error
            return str(message[field]) if message else None

        with self._translating_errors(), self._redis.pubsub() as subscription:
            (subscription.psubscribe if pattern.endswith("*") else subscription.subscribe)(pattern)
            # Until Redis has confirmed, a change could fall between the caller's read and its wait.
            if receive(TIMEOUT_SECONDS) is None:
                raise NameStoreError(f"the name store at {self._where} does not answer")
            yield receive

    def _wake_renewer(self) -> None:
        with self._translating_errors():
            self._redis.publish(OWNER_PREFIX + self._owner, "")

    def _disconnect(self) -> None:
        self._redis.close()
