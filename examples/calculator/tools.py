"""A tool is a function with type hints and a docstring. The model is shown both."""

import re


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def right(completions, answer, **columns):
    """The model's last message has the product as its last number."""
    finals = [messages[-1]["content"].replace(",", "") for messages in completions]
    return [re.findall(r"\d+", text)[-1:] == [str(product)] for text, product in zip(finals, answer, strict=True)]
