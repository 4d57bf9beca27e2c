"""A tool is a function with type hints and a docstring. The model is shown both."""

import re


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def last_number(text):
    """After any thoughts, with its sign and decimals: -57, 3.57 and 1,057 are not 57."""
    answer = text.rpartition("</think>")[2]
    numbers = re.findall(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?", answer)
    return float(numbers[-1].replace(",", "")) if numbers and "<think>" not in answer else None


def right(completions, answer, **columns):
    """The model's last message has the product as its last number."""
    finals = [messages[-1]["content"] for messages in completions]
    return [last_number(text) == float(product) for text, product in zip(finals, answer, strict=True)]
