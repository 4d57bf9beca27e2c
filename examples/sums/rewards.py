"""Rewards for sums. Each argument is a list with an entry for every completion; `answer` is the dataset's column."""

import re


def right(completions, answer, **columns):
    """The last number in the text is the sum."""
    return [re.findall(r"\d+", text)[-1:] == [str(total)] for text, total in zip(completions, answer, strict=True)]


def finished(stop_reason, **columns):
    """The model ended its answer itself, within the budget."""
    return [reason == "stop" for reason in stop_reason]


def right_and_finished(**columns):
    return [both == (True, True) for both in zip(right(**columns), finished(**columns), strict=True)]
