"""Counting work instead of timing it, so that a test of growth gives the same answer on any machine."""

import sys


def lines_run(function, *args):
    """How many lines of realsys's own Python the call runs in this thread. Each turn of a loop counts."""
    count = 0

    def on_line(frame, event, arg):
        nonlocal count
        count += event == "line"
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_globals.get("__name__", "").startswith("realsys.") else None)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    assert count
    return count
