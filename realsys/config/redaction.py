"""Redacts a config's secrets. In sections where users keep credentials, text is hidden unless known to be safe.

Everything here works on settings as `RunConfig.plain()` gives them.
"""

import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from realsys.config.fingerprints import PLACEHOLDER, placeholder
from realsys.masking import SECRET_NAME, add_secrets, add_secrets_of_environment, mask_urls

KeyPath = tuple[str | int, ...]

NOTES = "redacted"  # the key under which a written config says where its hidden values came from
REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")

_OPEN_SECTIONS = ("args", "env", "config")  # users choose the keys in these
_ADDRESSES = ("urls", "name_store", "address")
_PROMPT_SECTIONS = ("json_schema", "chat_template_kwargs")  # the model gets these, whatever keys they have
_BUILTIN_ARGUMENTS = (
    "pattern",
    "column",
    "tools",
    "environment",
    "agent",
    "cwd",
    "tool_errors",
    "tool_timeouts",
    "model",
)
_SAFE_VARIABLE = re.compile(r"(CUDA|NCCL|GLOO|OMP|MKL|TORCH|PYTORCH|TRITON|LC)_\w+|(PYTHON|LD_LIBRARY_)?PATH|LANG|TZ")
_FLAG_WORD = re.compile(r"|true|false|yes|no|on|off|none|null|auto", re.IGNORECASE)
_NUMBERS = re.compile(r"-?\d{1,7}(\.\d{1,9})?(e-?\d{1,3})?(,\d{1,3})*")
_SAFE_TEXT = re.compile(
    r"""debug|info|warning|error|cpu|cuda(:\d+)?|b?float(16|32)|half|fp8(_e\dm\d)?
      | python[\d.]{0,5}|node|bash|sh|uv|run
      | [\w./-]+\.(py(:[\w.]+)?|sh|js|jsonl?|ya?ml|toml|txt|csv|parquet|jinja)  # a file, or a function in one
      | ((Bearer|Basic|Token)\ )?\$\{env:\w+\}""",
    re.VERBOSE,
)
_OPTION = re.compile(r"-[A-Za-z]|--[a-z][a-z_-]{0,60}")
_SAFE_ROUTE = re.compile(r"(/(v?\d{1,2}|api|chat|completions|generate|score|reward|judge|\$\{env:\w+\}|))*")
_SAFE_USER = re.compile(r"([\w.-]*:)?\$\{env:\w+\}")
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]{0,20}://)?((?P<user>[^/?#]*)@)?(?P<host>[\w.-]*|\[[0-9a-f:]+\])(?P<port>:\d{1,5})?"
    r"(?P<path>/[^?#@]*)?(\?(?P<query>[^#@]*))?(?P<fragment>#[^@]*)?"
)


@dataclass
class Origin:
    """Where a config's hidden values came from. It has no part in whether two configs are equal."""

    files: list[str] = field(default_factory=list, compare=False)  # the files that hold the values in clear
    references: dict[KeyPath, str] = field(default_factory=dict, compare=False)  # as written, with `${env:NAME}`
    variables: dict[str, str] = field(default_factory=dict, compare=False)  # a placeholder for each one's value


def is_private(path: KeyPath) -> bool:
    """Whether this is a place in which people keep credentials."""
    if path[:1] == ("models",) and path[2:] in (("url",), ("api_key",)):
        return True
    # A source or a model may have any name, such as `json_schema` or `env`, so the search begins after it.
    named = 3 if path[:2] in (("data", "train"), ("data", "eval")) else 2 if path[:1] == ("models",) else 0
    for key in path[named:]:
        if key in _PROMPT_SECTIONS:
            return False
        if key in _OPEN_SECTIONS or key in _ADDRESSES:
            return True
    return False


def map_text(value: Any, change: Callable[[KeyPath, str], Any], path: KeyPath = ()) -> Any:
    """A copy of nested settings, with each string put through `change`."""
    if isinstance(value, dict):
        return {key: map_text(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(path, value) if isinstance(value, str) else value


def redact(settings: dict[str, Any]) -> dict[str, Any]:
    """With a placeholder for each hidden value. Redacting the result again changes nothing."""
    return _redact(settings, (), "", lambda value, path, name: placeholder(value, _origin_of_url(value)))


def hidden_values(settings: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    _redact(settings, (), "", lambda value, path, name: found.append(value))
    return found


def mask_from_now_on(settings: dict[str, Any]) -> None:
    """Have this process mask the hidden values, and the credentials within them, in whatever it prints or logs."""
    secrets: list[str] = []

    def collect(value: Any, path: KeyPath, name: str) -> None:
        likely = bool(SECRET_NAME.search(name)) or "env" in path
        for text in _texts(value):
            # A short plain word, such as `style: brief`, would be masked in every answer that happens to use it.
            if likely or len(text) >= 12 or (len(text) >= 6 and not text.isalpha()):
                secrets.extend([text, *_credentials_within(text)])

    add_secrets_of_environment()
    shown = json.dumps(_redact(settings, (), "", collect), ensure_ascii=False)
    add_secrets(secret for secret in secrets if not re.search(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", shown))


def _redact(value: Any, path: KeyPath, name: str, hide: Callable[[Any, KeyPath, str], Any]) -> Any:
    """`name` is what the user calls the value: its key, or in a command line the option before it."""
    private = is_private(path)
    if value is None or isinstance(value, bool) or (isinstance(value, str) and PLACEHOLDER.fullmatch(value)):
        return value
    if isinstance(value, str):
        return value if (_is_safe(value, path, name) if private else _has_no_login(value)) else hide(value, path, name)
    if private and SECRET_NAME.search(name) and value and not REFERENCE.search(json.dumps(value)):
        return hide(value, path, name)  # a number, or a mapping whose very keys may be the secrets
    if isinstance(value, list):
        names = _names_in_list(value, name)
        return [_redact(item, (*path, index), names[index], hide) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    builtin = not private and isinstance(value.get("path"), str) and ":" not in value["path"]
    result = {}
    for key, item in value.items():
        if builtin and key == "args" and isinstance(item, dict):
            places = {each: (*path, each) if each in _BUILTIN_ARGUMENTS else (*path, key, each) for each in item}
            result[key] = {each: _redact(item[each], places[each], each, hide) for each in item}
        else:
            result[key] = _redact(item, (*path, key), str(key), hide)
    return result


def _names_in_list(items: list[Any], name: str) -> list[str]:
    names = []
    for item in items:
        names.append(name)
        if isinstance(item, str) and _OPTION.fullmatch(item):
            names[-1], name = "", item
    return names


def _has_no_login(text: str) -> bool:
    return mask_urls(text) == text


def _is_safe(text: str, path: KeyPath, name: str) -> bool:
    if _FLAG_WORD.fullmatch(text) or (REFERENCE.search(text) and _SAFE_TEXT.fullmatch(text)):
        return True
    if SECRET_NAME.search(name):
        return False
    if "env" in path and _SAFE_VARIABLE.fullmatch(name):
        return _has_no_login(text)
    if _NUMBERS.fullmatch(text) or _SAFE_TEXT.fullmatch(text) or _is_local_path(text):
        return True
    if url := _URL.fullmatch(text):
        is_address = url["scheme"] or (url["port"] and re.fullmatch(r"localhost|[\d.]+", url["host"]))
        if is_address or (not set(path) & set(_OPEN_SECTIONS)):
            return _is_safe_url(url)
    option, equals, given = text.partition("=")
    if _OPTION.fullmatch(option) and (isinstance(path[-1], int) or name == "command" or not name):
        return not equals or _is_safe(given, path, option)
    if name == "command" and len(words := shell_words(text)) > 1:
        return all(map(_is_safe, words, [path] * len(words), _names_in_list(words, "")))
    return False


def _is_safe_url(url: re.Match[str]) -> bool:
    route = url["path"] or ""
    pairs = [pair.partition("=") for pair in url["query"].split("&")] if url["query"] else []
    return bool(
        (url["user"] is None or _SAFE_USER.fullmatch(url["user"]))
        and (_SAFE_ROUTE.fullmatch(route) or (not url["host"] and _is_local_path(route)))
        and all(equals and _is_safe(value, ("args",), name) for name, equals, value in pairs)
        and not url["fragment"]
    )


def _is_local_path(text: str) -> bool:
    """Only the first folder has to exist, so that the answer is the same before and after a run makes the rest."""
    found = re.fullmatch(r"(/[\w.-]+|~|\.\.?)/[\w./-]*", text)
    return bool(found and (found[1][0] != "/" or os.path.isdir(found[1])))


def _origin_of_url(value: Any) -> str:
    url = _URL.fullmatch(value) if isinstance(value, str) else None
    return f"{url['scheme']}{url['host']}{url['port'] or ''}" if url and url["scheme"] else ""


def shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text) if len(text) < 10_000 else []
    except ValueError:
        return []


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key in value if len(key) >= 16)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _credentials_within(text: str) -> Iterator[str]:
    """The parts that get printed alone: a URL's password, a header's token, an option's value, a line of a key file."""
    for found in re.finditer(r"://[^/\s:]*:([^/\s]+)@|(?:Bearer|Basic|Token) (\S+)", text):
        yield from (part := found[1] or found[2], urllib.parse.unquote(part))
    for found in re.finditer(r"(?<![\w-])([\w-]+)(?:=|(?<=[a-z]) (?=\S))([^\s&;'\"]+)", text):
        if SECRET_NAME.search(found[1]) and (found[1].startswith("-") or "=" in found[0]):
            yield found[2]
    for word in re.split(r"[\s=&?;,'\"@/:]+", text):
        if len(word) >= 12 and (re.search(r"\d", word) or len(word) >= 20):
            yield word
