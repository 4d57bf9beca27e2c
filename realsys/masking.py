"""Takes secrets out of text: the values that this process has been told of, and the credentials in any URL."""

import json
import os
import re
import urllib.parse
from collections.abc import Iterable
from typing import Any

MASK = "(hidden)"
SECRET_NAME = re.compile(
    r"keys?$|token$|secret|passw|passphrase|pwd$|auth(?!or(?!iz))|credential|cookie|bearer|(?:^|[_-])(?:pin|pass|sig)$",
    re.IGNORECASE,
)
_SHORTEST = 4  # masking anything shorter would garble the text, and hide nothing worth guessing
_WHOLE_WORD_BELOW = 12  # a short value may be part of an innocent word
_URL_USER = re.compile(r"(?<=://)[^/\s'\"]{1,4096}(?=@)|(?<=:/)[^/\s:'\"]{0,256}:[^/\s'\"]{1,4096}(?=@)")
_URL_QUERY = re.compile(r"([?&][\w.-]{0,40}(?:key|token|secret|password|sig|signature|credential)=)[^&\s'\"]+", re.I)

_known: dict[str, re.Pattern[str]] = {}  # longest first; the dict is replaced, never mutated, so any thread may read it


def add_secrets(values: Iterable[str]) -> None:
    """From now on `mask` hides these, also as Python, JSON and URLs escape them."""
    global _known
    forms = set(_known)
    for value in values:
        if len(value := value.strip()) >= _SHORTEST and value not in MASK:
            quoted = urllib.parse.quote(value, safe="", errors="replace")
            forms |= {value, repr(value)[1:-1], json.dumps(value)[1:-1], quoted}
    _known = {form: _known.get(form) or _pattern(form) for form in sorted(forms, key=len, reverse=True)}


def _pattern(secret: str) -> re.Pattern[str]:
    if len(secret) >= _WHOLE_WORD_BELOW:
        return re.compile(re.escape(secret))
    return re.compile(rf"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}})){re.escape(secret)}(?![^\W_])")


def mask(text: str) -> str:
    for secret, pattern in _known.items():
        if secret in text:
            text = pattern.sub(MASK, text)
    return mask_urls(text)


def mask_bytes(data: bytes) -> bytes:
    return mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def mask_urls(text: str) -> str:
    """Mask credentials in URLs. A `${env:NAME}` reference is not a secret, and stays."""
    if ":/" not in text:
        return text
    text = _URL_USER.sub(lambda found: found[0] if "${env:" in found[0] else MASK, text)
    return _URL_QUERY.sub(lambda found: found[0] if "=${env:" in found[0] else found[1] + MASK, text)


def mask_values(value: Any) -> Any:
    """Masks every string in nested lists and dicts. Keys are left alone."""
    if isinstance(value, dict):
        return {key: mask_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_values(item) for item in value]
    return mask(value) if isinstance(value, str) else value


class StreamMask:
    """Masks bytes that come in chunks, where a secret may be split between two."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        """Returns what is safe to pass on. An empty chunk ends the stream, and releases the rest."""
        data = mask_bytes(self._held + chunk)
        end = len(data)
        for secret in [each.encode(errors="replace") for each in _known] if chunk else ():
            start = max(0, len(data) - len(secret) + 1)
            while (start := data.find(secret[:1], start, end)) >= 0:
                if secret.startswith(data[start:]):
                    end = start
                start += 1
        self._held = data[end:]
        return data[:end]


def add_secrets_of_environment() -> None:
    """Mask HF_TOKEN, OPENAI_API_KEY and the like, which appear in no config but may still be printed."""
    named = (value for name, value in os.environ.items() if SECRET_NAME.search(name))
    add_secrets(value for value in named if len(value) >= 8 and not os.path.exists(value))
