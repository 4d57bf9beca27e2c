"""The name store through which processes find each other: Redis, or files where there is no Redis."""

from urllib.parse import unquote

from realsys.name_resolve.store import NameExistsError, NameNotFoundError, NameStore, NameStoreError

__all__ = ["NameExistsError", "NameNotFoundError", "NameStore", "NameStoreError", "open_store"]


def open_store(url: str) -> NameStore:
    """Open the store at a `redis://`, `rediss://`, `unix://` or `file://` URL, or fail."""
    scheme, _, rest = url.partition("://")
    if scheme in ("redis", "rediss", "unix"):
        from realsys.name_resolve.redis_store import RedisStore

        return RedisStore(url)
    if scheme == "file" and rest:
        from realsys.name_resolve.file_store import FileStore

        return FileStore(unquote(rest))
    raise NameStoreError("a name store's URL starts with redis://, rediss://, unix:// or file://")
