"""A reward gets one prompt's answers, and the dataset's columns by name. Each is a list, by answer."""

import re


def last_number(text: str) -> float | None:
    """After any thoughts, with its sign and decimals: -57, 3.57 and 1,057 are not 57."""
    answer = text.rpartition("</think>")[2]
    numbers = re.findall(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?", answer)
    return float(numbers[-1].replace(",", "")) if numbers and "<think>" not in answer else None


def correct(completions: list[str], answer: list[int], stop_reason: list[str], **columns: object) -> list[float]:
    """1 if the last number is the sum and the model then stops, and 0.2 for either alone."""
    rewards = []
    for text, expected, reason in zip(completions, answer, stop_reason, strict=True):
        right, finished = last_number(text) == float(expected), reason == "stop"
        rewards.append(1.0 if right and finished else 0.2 if right or finished else 0.0)
    return rewards
