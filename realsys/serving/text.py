"""Where text ends: stop strings, and what of an unfinished answer is safe to show."""

from typing import Any

_SLACK_TOKENS = 2  # a decoder may strip the space before the first word that it is given


class StopStrings:
    def __init__(self, strings: list[str], tokenizer: Any) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        self._window = max(len(string.encode()) for string in strings) + _SLACK_TOKENS  # a token is at least a byte

    def find(self, ids: list[int]) -> str | None:
        """The first string that the last token completes."""
        tail = ids[-self._window :]
        text, before = self._tokenizer.decode(tail), len(self._tokenizer.decode(tail[:-1]).rstrip("\ufffd"))
        places = [(text.find(string, max(0, before - len(string) + 1)), string) for string in self._strings]
        return min((place for place in places if place[0] >= 0), default=(0, None))[1]


def without_beginnings(text: str, strings: list[str]) -> str:
    """`text` less an end that may yet grow into one of `strings`, or into a whole character."""
    text = text.rstrip("\ufffd")
    longest = max(map(len, strings), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(string.startswith(text[start:]) for string in strings):
            return text[:start]
    return text
