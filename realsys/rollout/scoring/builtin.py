"""The rewards that have names. Each is made from its `args`, and then judges one reply's text for one row."""

import decimal
import functools
import importlib.util
import re
from typing import Any

from realsys.errors import ConfigError, needs
from realsys.rollout.reading.source import Row, lookup

ANSWER_COLUMNS = ["answer", "solution", "reward_model.ground_truth", "ground_truth"]

_FINAL = re.compile(r"####[ \t]*(.+)\Z")  # how GSM8K's solutions end
_FINAL_NUMBER = re.compile(r"####[ \t]*\$?(-?\d[\d,]*(?:\.\d+)?)\.?[ \t]*$", re.MULTILINE)  # not a Markdown heading
_PROSE = re.compile(r"\$|\\boxed|\\\(|(?<!\\)\\\[|(?<![\\{\w])[A-Za-z]{2,} [A-Za-z]{2,}(?![^{]*\})")


class Builtin:
    columns: list[str] = []  # a row must have one of them

    def __call__(self, text: str, row: Row) -> float | None:
        raise NotImplementedError


class Regex(Builtin):
    def __init__(self, pattern: str) -> None:
        self._pattern = _compile(pattern)

    def __call__(self, text: str, row: Row) -> float:
        return float(bool(self._pattern.search(text)))


class _AgainstAnswer(Builtin):
    def __init__(self, column: str | None = None) -> None:
        self.columns = [str(column)] if column else ANSWER_COLUMNS

    def _answers(self, row: Row) -> list[str]:
        """A list in the row holds alternatives."""
        value: Any = next((each for column in self.columns if (each := lookup(row, column)) not in (None, "")), [])
        texts = (_as_text(each).strip() for each in (value if isinstance(value, list) else [value]) if each is not None)
        return [found[1] if (found := _FINAL.search(text)) else text for text in texts if text]


class ExactMatch(_AgainstAnswer):
    def __init__(self, column: str | None = None, pattern: str | None = None, ignore_case: bool = False) -> None:
        super().__init__(column)
        self._pattern, self._fold = _compile(pattern) if pattern else None, str.casefold if ignore_case else str

    def __call__(self, text: str, row: Row) -> float | None:
        if not (answers := self._answers(row)):
            return None
        if self._pattern:
            found = list(self._pattern.finditer(text))
            group = 1 if self._pattern.groups else 0
            text = (found[-1][group] or "") if found else ""
        return float(self._fold(text.strip()) in map(self._fold, answers))


class Math(_AgainstAnswer):
    def __init__(self, column: str | None = None) -> None:
        super().__init__(column)
        with needs("math"):
            if not importlib.util.find_spec("math_verify"):  # importing it takes seconds, which a check need not
                raise ImportError("No module named 'math_verify'")

    def __call__(self, text: str, row: Row) -> float | None:
        from math_verify import parse, verify

        if not (expected := [parsed for answer in self._answers(row) if (parsed := _parse_answer(answer))]):
            return None
        final = [] if "\\boxed" in text else _FINAL_NUMBER.findall(text)
        given = parse(final[-1] if final else text)
        return float(any(verify(each, given) for each in expected))


BUILTIN: dict[str, type[Builtin]] = {"exact_match": ExactMatch, "math": Math, "regex": Regex}


@functools.lru_cache(16)
def _parse_answer(answer: str) -> list[Any]:
    from math_verify import parse

    # math-verify finds LaTeX only between delimiters: of a bare `2\sqrt{3}` it would take the 2.
    return parse(answer if _PROSE.search(answer.replace("\\$", "")) else f"\\boxed{{{answer}}}")


def _as_text(value: Any) -> str:
    if isinstance(value, dict | bytes):
        raise ConfigError(f"an answer should be text, a number or a list of them, not {value!r:.60}; set args.column")
    # Tables make floats of whole numbers, and 1e-05 is no way to write an answer.
    return f"{decimal.Decimal(repr(value)).normalize():f}" if isinstance(value, float) else str(value)


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise ConfigError(f"{pattern!r:.80} is not a regular expression ({error})") from None
