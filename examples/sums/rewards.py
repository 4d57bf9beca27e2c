"""Rewards for sums. Each argument is a list with an entry for every completion; `answer` is the dataset's column."""

import re


def last_number(text):
    """After any thoughts, with its sign and decimals: -57, 3.57 and 1,057 are not 57."""
    answer = text.rpartition("</think>")[2]
    numbers = re.findall(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?", answer)
    return float(numbers[-1].replace(",", "")) if numbers and "<think>" not in answer else None


def right(completions, answer, **columns):
    """The last number in the text is the sum."""
    return [last_number(text) == float(total) for text, total in zip(completions, answer, strict=True)]


def finished(stop_reason, **columns):
    """The model ended its answer itself, within the budget."""
    return [reason == "stop" for reason in stop_reason]


def right_and_finished(**columns):
    return [both == (True, True) for both in zip(right(**columns), finished(**columns), strict=True)]
