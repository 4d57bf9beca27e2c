"""Lines for the user."""

import contextlib

from realsys.errors import printable


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal is no reason to end the run
        print(printable(text), flush=True)


def shortened(text: str, characters: int) -> str:
    """Leave out the middle of a text that has more than that many characters."""
    half = characters // 2
    return text if len(text) <= characters else f"{text[:half]} [...] {text[-half:]}"
