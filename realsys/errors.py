"""The root of realsys's errors, and helpers for their wording."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Iterator

from realsys.masking import mask


class RealsysError(Exception):
    """A failure whose message says all that the user needs; the command line shows it without a traceback."""

    def __str__(self) -> str:
        return mask(super().__str__())


class ConfigError(RealsysError, ValueError):
    """Something that the user gave (a setting, a file, a class) can't be used."""


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wraps the import of an optional dependency, and turns an ImportError into advice to install `extra`."""
    try:
        yield
    except ImportError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"install realsys with its [{extra}] extra for this ({reason})") from None


def check_installed(extra: str, module: str) -> None:
    """As `needs`, without importing a module that is slow to import, or that only another process uses."""
    import importlib.util

    if not importlib.util.find_spec(module):
        with needs(extra):
            raise ImportError(f"No module named {module!r}")


@contextlib.contextmanager
def naming(key: str, spec: str) -> Iterator[None]:
    """Wraps the loading of the user's `spec`, and turns a failure into a ConfigError that names the setting `key`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None
    except (Exception, SystemExit):
        import traceback

        raise ConfigError(f"{key}: {spec} can't be set up:\n{traceback.format_exc().rstrip()}") from None


def suggestion(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """The end of a sentence about an unknown name: the nearest known one, or else a few of them."""
    import difflib

    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1, cutoff=likeness):
        return f"; did you mean {close[0]!r}?"
    if not known:
        return ""
    more = ", ..." if len(known) > 20 else ""
    return f"; there are: {', '.join(known[:20])}{more}"


def no_space(error: str) -> str | None:
    """The first line of an error's text, if it reports a full disk, a quota or a file size limit.

    The text is matched because errno is lost when an error comes from another process, or from Rust or C++.
    """
    first = error.partition("\n")[0]
    return first if any(os.strerror(code) in first for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)) else None


def printable(text: str) -> str:
    """Mask secrets, and escape control characters, so that text from elsewhere can't drive the terminal."""
    text = mask(text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def hub_failure(error: BaseException) -> str:
    """The end of a message about a name that the hub did not supply: the library's first sentence, and what to do."""
    first = re.split(r"(?<=\.) |\n", mask(str(error)).strip())[0].rstrip(".") or type(error).__name__
    return (
        f"the hub did not supply it ({first[:160]}). Check the name and the network, or give a local path. "
        "If it is private or gated, run `hf auth login` or set HF_TOKEN"
    )
