"""A reward gets one prompt's answers, and the dataset's columns by name. Each is a list, by answer."""

import re


def correct(completions: list[str], answer: list[int], stop_reason: list[str], **columns: object) -> list[float]:
    """1 if the last number is the sum and the model then stops, and 0.2 for either alone."""
    rewards = []
    for text, expected, reason in zip(completions, answer, stop_reason, strict=True):
        right, finished = re.findall(r"\d+", text)[-1:] == [str(expected)], reason == "stop"
        rewards.append(1.0 if right and finished else 0.2 if right or finished else 0.0)
    return rewards
