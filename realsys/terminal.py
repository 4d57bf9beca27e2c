"""Lines for the user."""

import contextlib

from realsys.errors import printable


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal is no reason to end the run
        print(printable(text), flush=True)
