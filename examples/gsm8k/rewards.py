"""GSM8K's `answer` is a worked solution that ends in `#### 72`."""

import re
from decimal import Decimal

NUMBER = re.compile(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def last_number(text):
    found = NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


def correct(completions, answer, **columns):
    """The last number in the completion is the answer."""
    pairs = zip(map(last_number, completions), map(last_number, answer), strict=True)
    return [None if expected is None else given == expected for given, expected in pairs]
