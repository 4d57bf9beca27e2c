"""The built-in rewards. Each is made from its `args`, and then scores one reply's text for one row."""

import decimal
import math
import re
from collections.abc import Iterable
from typing import Any

from realsys.chat.thoughts import after_thoughts, names_a_tag
from realsys.data.rows import Row, lookup
from realsys.errors import ConfigError, check_installed
from realsys.rewards.math_answer import boxes, final_answer
from realsys.rewards.math_equality import equal

ANSWER_COLUMNS = ["answer", "solution", "reward_model.ground_truth", "ground_truth"]

_FINAL = re.compile(r"####[ \t]*(.+)\Z")  # how GSM8K's solutions end


class Builtin:
    columns: list[str] = []  # a row must have one of them
    _pattern: re.Pattern[str] | None = None

    def __call__(self, text: str, row: Row) -> float | None:
        """Score a reply whose thoughts, if it has any, are between common tags."""
        return self.score(text if self.sees_thoughts() else after_thoughts(text), row)

    def sees_thoughts(self, own_tags: Iterable[str] = ()) -> bool:
        return self._pattern is not None and names_a_tag(self._pattern.pattern, own_tags)

    def score(self, reply: str | None, row: Row) -> float | None:
        """`reply` is what follows the thoughts, or None if they are unfinished."""
        raise NotImplementedError


class Regex(Builtin):
    _pattern: re.Pattern[str]

    def __init__(self, pattern: str) -> None:
        self._pattern = _compile(pattern)

    def score(self, reply: str | None, row: Row) -> float:
        return float(reply is not None and bool(self._pattern.search(reply)))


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

    def score(self, reply: str | None, row: Row) -> float | None:
        if not (answers := self._answers(row)):
            return None
        if reply is None:
            return 0.0
        if self._pattern:
            found = list(self._pattern.finditer(reply))
            group = 1 if self._pattern.groups else 0
            reply = (found[-1][group] or "") if found else ""
        return float(self._fold(reply.strip()) in map(self._fold, answers))


class Math(_AgainstAnswer):
    def __init__(self, column: str | None = None) -> None:
        super().__init__(column)
        check_installed("math", "math_verify")

    def score(self, reply: str | None, row: Row) -> float | None:
        solutions = (after_thoughts(answer) or answer for answer in self._answers(row))
        if not (expected := list(filter(None, map(final_answer, solutions)))):
            return None
        if reply is None:
            return 0.0
        given = [final_answer(reply)]
        if len(listed := boxes(reply)) > 1:  # the roots of an equation, say, in a box each
            given.append(", ".join(listed))
        return float(any(equal(answer, each) for answer in expected for each in given))


BUILTIN: dict[str, type[Builtin]] = {"exact_match": ExactMatch, "math": Math, "regex": Regex}


def _as_text(value: Any) -> str:
    if isinstance(value, dict | bytes):
        raise ConfigError(f"an answer should be text, a number or a list of them, not {value!r:.60}; set args.column")
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)  # NaN is a table's empty cell
    # Write a float as an answer would be written: 5.0 as 5, 0.1 + 0.2 as 0.3, and 1e-05 as 0.00001.
    return f"{decimal.Decimal(repr(value) if value.is_integer() else f'{value:.15g}').normalize():f}"


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise ConfigError(f"{pattern!r:.80} is not a regular expression ({error})") from None
