"""A server's address, as people write it."""

import contextlib
import urllib.parse

from realsys.errors import ConfigError
from realsys.masking import mask


def server_url(address: str) -> str:
    """The base URL for `host:port`, or for a URL that may end in `/v1`, as an OpenAI client's does."""
    url = (address if "://" in str(address) else f"http://{address}").strip().rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
            return url
    raise ConfigError(f"a server's address should be host:port or an http(s) URL, not {mask(repr(address)):.80}")
