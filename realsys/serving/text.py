"""Stop strings, and incremental detokenisation of an unfinished answer."""

from typing import Any

_SLACK_TOKENS = 2  # a decoder may strip the space before the first word that it is given
_WINDOW_TOKENS = 16


class StopStrings:
    def __init__(self, strings: list[str], tokenizer: Any) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        self.window = max(len(string.encode()) for string in strings) + _SLACK_TOKENS  # a token is at least a byte

    def find(self, ids: list[int]) -> str | None:
        """The first string that the last token completes."""
        tail = ids[-self.window :]
        text, before = self._tokenizer.decode(tail), len(self._tokenizer.decode(tail[:-1]).rstrip("\ufffd"))
        places = [(text.find(string, max(0, before - len(string) + 1)), string) for string in self._strings]
        return min((place for place in places if place[0] >= 0), default=(0, None))[1]


class Detokenizer:
    """Decodes a growing answer through a window of its last tokens, so that a token's cost does not grow with it."""

    def __init__(self, tokenizer: Any, skipped: frozenset[int]) -> None:
        self._tokenizer, self._skipped = tokenizer, skipped
        self._window: list[int] = []
        self._given = 0  # characters of the window's text that have been returned
        self._cut = 0  # an index in the window at which a character is known to begin, or 0

    def add(self, ids: list[int]) -> str:
        """The text that `ids` add, without a last character whose bytes are still incomplete."""
        window = self._window
        window += [token for token in ids if token not in self._skipped]
        text = self._tokenizer.decode(window)
        settled = len(text.rstrip("\ufffd"))
        if stuck := len(window) > 8 * _WINDOW_TOKENS:  # invalid UTF-8: only the last 3 bytes can still be completed
            settled, self._cut = max(settled, len(text) - 3), self._cut or len(window) - _WINDOW_TOKENS
        new, self._given = text[self._given : settled], max(self._given, settled)
        if (stuck or settled == len(text)) and len(window) >= self._cut + _WINDOW_TOKENS:
            del window[: self._cut]
            self._given -= len(text) - len(self._tokenizer.decode(window))
            self._cut = len(window) if settled == len(text) else 0
        return new


def without_partial_stop(text: str, strings: list[str]) -> str:
    """`text` without a suffix that could still grow into one of `strings`, or into a whole character."""
    text = text.rstrip("\ufffd")
    longest = max(map(len, strings), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(string.startswith(text[start:]) for string in strings):
            return text[:start]
    return text
