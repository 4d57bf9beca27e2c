"""Whether two answers to a maths problem are the same value.

math-verify compares expressions, but it rounds to six decimals, drops units and bases, and reads a word as a product of
letters. So words, times, units and lists are compared here, and math-verify gets only exact numbers.
"""

import contextlib
import functools
import importlib
import re
import signal
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

MAX_CHARACTERS = 1000  # of an answer that is parsed. A longer one must match as text
SECONDS = 5  # for one comparison, which `9^{9^{9^9}}` would never finish
NO_TIMEOUT = 3600  # turns off math-verify's wall-clock timeout; None would make it warn
ROUNDED_DIGITS = 10  # a decimal with this many significant digits may stand for a value that it rounds

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)\s*\{([^{}]*)\}"
_INEQUALITY = r"[<>≤≥]|\\[lg]eq?(?![a-z])"
_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)")
_SPELLINGS = [
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![A-Za-z])|\\?\$|[€£¥]|(?<!\\)\\[()\[\]]", ""),
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[!,;: ]|\\q?quad|~|\s+", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(?:mathbf|boldsymbol)\s*\{([^{}]*)\}", r"\1"),
    (r"\\text\s*\{\s*(and|or)\s*\}", r" \1 "),
    (r"\\(?:mathrm|text)\{([ei])\}", r" \1"),
    ("\N{MINUS SIGN}", "-"),
    ("\N{MULTIPLICATION SIGN}", r"\\times "),
    (r"π|(?<![\\A-Za-z])pi\b", r"\\pi "),
    (r"∞|(?<![\\A-Za-z])infinity\b", r"\\infty "),
    (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|°|\\degree", "°"),
    (r"\\?%|\\text\s*\{\s*percent\s*\}|\bpercent\b", "%"),
    (r"\\varnothing|\\emptyset|∅", r"\\{\\}"),
    (r"^\s*\*\*(.*)\*\*\.?\s*$", r"\1"),
    (r"^\s*(?:\\text\s*\{[^{}]*(?:\bis|:)\s*\}|\\approx)", ""),
    (r"(?<=\d)\^?\{?(?:\\text\s*\{(?:st|nd|rd|th)\})\}?$", ""),
    (r"^\s*[a-z]\s*\\in(?![a-z])", ""),
]
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|than|least|most|squared|cubed|factorial|sin|cos|tan|log|sqrt|halves|thirds|\w+ths)\b"
)
# Each entry is one unit. Two answers differ if both name a unit of these, and not the same one.
_UNITS = """mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inche,
ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter, l liter litre,
s sec second, min minute, h hr hour, day, week, month, year, dollar, cent, ° degree, rad radian, %"""
_UNIT_NAMES = {name: names.split()[0] for names in _UNITS.split(",") for name in names.split()}


class _OutOfTime(BaseException):
    """A BaseException, so that `except Exception` in sympy and math-verify does not catch it."""


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Leaves the block after SECONDS of CPU time. Wall-clock time would mark right answers wrong under load."""

    def expire(number: int, frame: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGVTALRM, expire)
    try:
        with contextlib.suppress(_OutOfTime, RecursionError):
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def equal(expected: str, given: str) -> bool:
    if max(len(expected), len(given)) > MAX_CHARACTERS:
        return expected.strip() == given.strip()
    importlib.import_module("math_verify")  # outside the limit, since an interrupted import would stay broken
    with time_limit():
        expected = _tidy(expected)
        if _items(expected)[0] == "list":  # then `200,100` is two numbers
            given = given.replace(",", " , ") if not re.search(r"\{,\}|,\\!|\\,|, ", given) else given
        return _equal(expected, _tidy(given))
    return False


def is_word(letters: str) -> bool:
    """Whether the letters are a word, and not a product of variables such as `xy` or `abc`."""
    found = set(letters.lower())
    return bool(found & set("eiou")) or ("a" in found and not found <= set("abcdx")) or not letters.isascii()


def plain_exponents(text: str, delimiter: str = "") -> str:
    """Rewrite `4.5e33` with a power of ten, since LaTeX would read the `e` as Euler's number."""
    latex = rf"{delimiter}\1\\times10^{{\2}}{delimiter}"
    return re.sub(r"(?<![\w.])\$?(-?\d+(?:\.\d+)?)[eE]\+?(-?\d+)(?![\w]|\.\d)\$?", latex, text)


def _tidy(answer: str) -> str:
    for pattern, replacement in _SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    answer = answer.strip().removesuffix(".").strip()
    if whole := re.fullmatch(_TEXT, answer):
        answer = whole[1].strip().removesuffix(".")
    if len(re.findall(r"\d[\d,]*", answer)) <= 2 and not re.search(r"[(\[]|\\\{", answer):  # not a tuple or a set
        answer = re.sub(r"(?<![\d,.])[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d,/])", lambda x: re.sub("[, ]", "", x[0]), answer)
    answer = re.sub(r"(\d*)\.(\d*)\\(?:overline|bar)\s*\{?(\d+)\}?", _repeating, answer)
    answer = re.sub(r"(?<![\d.^_])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", answer)
    return plain_exponents(answer)


def _repeating(decimal: re.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    value = (int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _equal(expected: str, given: str) -> bool:
    expected, given = expected.strip(), given.strip()
    if not expected or not given:
        return False
    if expected == given:
        return True
    # Each gives None unless the answers are of its kind.
    for compare in (_choices, _times, _collections, _words, _bases, _quantities):
        if (verdict := compare(expected, given)) is not None:
            return verdict
    return _expressions(expected, given)


def _unwrapped(answer: str) -> str:
    return " ".join(re.sub(_TEXT, r" \1 ", answer).split())


def _choices(expected: str, given: str) -> bool | None:
    """Compare multiple-choice answers: `C`, `(C)` or `(C) 12`. The last matches by its letter or by its value."""

    def split(answer: str) -> tuple[str, str]:
        found = re.fullmatch(r"\(([A-E])\) ?(.*)|([A-E])(?:[.:)] (.*))?", _unwrapped(answer))
        return (found[1] or found[3], found[2] or found[4] or "") if found else ("", answer)

    (letter, value), (given_letter, given_value) = split(expected), split(given)
    if letter and given_letter:
        return letter == given_letter and (not value or not given_value or _equal(value, given_value))
    return _equal(value, given_value) if (letter or given_letter) and value and given_value else None


def _times(expected: str, given: str) -> bool | None:
    pattern = r"(\d\d?)(?: ?: ?(\d\d))? ?(?:([ap])\.? ?m\.?)?"
    one, two = (re.fullmatch(pattern, _unwrapped(each).lower()) for each in (expected, given))
    if not (one and two and (one[2] or one[3]) and (two[2] or two[3])):
        return False if (one and one[2] and one[3]) or (two and two[2] and two[3]) else None
    written = {(int(each[1]), int(each[2] or 0)) for each in (one, two)}
    of_day = {(int(x[1]) % 12 + 12 * (x[3] == "p") if x[3] else int(x[1]), int(x[2] or 0)) for x in (one, two)}
    return len(of_day) == 1 or (len(written) == 1 and not (one[3] and two[3]))


def _collections(expected: str, given: str) -> bool | None:
    (kind, items), (given_kind, given_items) = _items(expected), _items(given)
    if not kind and not given_kind:
        return None
    kinds = {kind, given_kind}
    if kinds == {"union", "list"} and re.search(_INEQUALITY, expected + given):  # `x < 2 or x > 3`
        kinds = {"union"}
    if "" in kinds and re.search(_INEQUALITY, expected + given):
        return _expressions(expected, given)  # an inequality may be an interval
    fits = len(kinds) == 1 or kinds in ({"list", "set"}, {"list", "()"}, {"", "set"}, {"()", "matrix 1"})
    if not fits or len(items) != len(given_items):
        return False
    if not kinds <= {"list", "set", "union", ""}:
        return all(map(_equal, items, given_items))
    for item in items:
        if (match := next((each for each in given_items if _equal(item, each)), None)) is None:
            return False
        given_items.remove(match)
    return True


def _items(answer: str) -> tuple[str, list[str]]:
    """The kind of collection, and its items. The kind is the brackets for a tuple or interval, and "" for one value."""
    if matrix := re.fullmatch(r"\\begin\{([pb]?matrix)\}((?:(?!\\begin).)*)\\end\{\1\}", answer):
        rows = [row.split("&") for row in matrix[2].split("\\\\") if row.strip()]
        return f"matrix {max(map(len, rows), default=0)}", [cell for row in rows for cell in row]
    if len(parts := _split(answer, r"(?:,\s*)?\b(?:and|or)\b|[,;]")) > 1:
        return "list", [each for part in parts for each in _both_signs(part)]
    if len(parts := _split(answer, r"\\cup(?![a-z])")) > 1:
        return "union", parts
    if (inner := re.fullmatch(r"\\\{([^|:]*)\\\}", answer)) and "\\mid" not in answer:
        return "set", [each for part in _split(inner[1], ",") if part for each in _both_signs(part)]
    inner = re.fullmatch(r"(?:\([a-z, ]+\) ?= ?)?([(\[])(.*)([)\]])", answer)
    if inner and len(parts := _split(inner[2], ",")) > 1:
        return inner[1] + inner[3], parts
    return "list" if len(signs := _both_signs(answer)) > 1 else "", signs


def _both_signs(answer: str) -> list[str]:
    pieces = re.split(r"\\pm(?![a-z])|±", answer)
    return [sign.join(pieces) for sign in "+-"] if len(pieces) == 2 else [answer]


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets."""
    parts, depth, start = [], 0, 0
    for found in re.finditer(rf"([(\[{{])|([)\]}}])|{separator}", text):
        depth += bool(found[1]) - bool(found[2])
        if depth < 0:  # as inside `(1, 2) \times (3, 4)`
            return [text]
        if not depth and not found[1] and not found[2]:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def _words(expected: str, given: str) -> bool | None:
    texts = [_unwrapped(each).casefold() for each in (expected, given)]
    is_name = re.fullmatch(r"[A-Z]{3,}", _unwrapped(expected))  # an order of points or of choices
    if is_name or any(re.fullmatch(r"[^\W\d_]{2}(?:[^\W\d_]|[ '])*", text) and is_word(text) for text in texts):
        return texts[0] == texts[1]
    return None


def _bases(expected: str, given: str) -> bool | None:
    pattern = r"\(?(-?\d[\dA-F.]*|[A-F][\dA-F.]+)\)?_\{? ?(\d+) ?\}?"
    found = [re.fullmatch(pattern, _unwrapped(each)) for each in (expected, given)]
    numerals = {each and (each[1].lstrip("0"), each[2]) for each in found}
    return len(numerals) == 1 if any(found) else None


def _quantities(expected: str, given: str) -> bool | None:
    """A unit may be left out, but not changed. `50%` is both 50 and 0.5."""
    (value, unit), (given_value, given_unit) = _without_unit(expected), _without_unit(given)
    if unit is None and given_unit is None:
        return None
    if _CHANGES_THE_VALUE.search(f"{unit} {given_unit}".replace("months", "")):
        return _unwrapped(expected) == _unwrapped(given)
    known, given_known = _known_units(unit or ""), _known_units(given_unit or "")
    if known and given_known and known != given_known:
        return False
    if _equal(value, given_value):
        return True
    if {unit, given_unit} == {"°", None} and "\\pi" in expected + given:
        return _expressions(expected, given)
    if unit == "%" and given_unit is None:
        return _expressions(rf"\frac{{{value}}}{{100}}", given)
    return given_unit == "%" and unit is None and _expressions(expected, rf"\frac{{{given_value}}}{{100}}")


def _without_unit(answer: str) -> tuple[str, str | None]:
    power = r"(?:\^\{?[23]\}?)?"
    written = rf"(?:{_TEXT}{power}[ /]*)+|%|°(?: ?[CF])?|(?<=[\d}}] )[A-Za-z]{{2}}[A-Za-z ./]*{power}"
    if not (found := re.search(rf"(?<=.)(?:{written})$", answer)) or not re.search(r"\d|\\pi", answer[: found.start()]):
        return answer, None
    value, unit = answer[: found.start()].strip(), _unwrapped(found[0]).lower()
    if re.search(r"(?<![\^{])\d", unit) or (unit == "°" and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value)):
        return answer, None
    first = re.split(r"[ ./^]", unit)[0]
    if found[0][0].isalpha() and not is_word(first) and not _known_units(first) and first not in ("mph", "sq"):
        return answer, None  # a product, as in `2 xy`
    return rf"({value})\times{_SCALES[first]}" if first in _SCALES else value, unit


def _known_units(unit: str) -> list[str]:
    words = re.findall(r"[a-z]+|[°%]", unit)
    names = [name for word in words if (name := _UNIT_NAMES.get(word) or _UNIT_NAMES.get(word.removesuffix("s")))]
    powers = [power for power, spelt in (("2", r"2|\bsq"), ("3", r"3|\bcubic")) if re.search(spelt, unit)]
    return names and names + powers


def _expressions(expected: str, given: str) -> bool:
    if _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(given):
        return Decimal(expected) == Decimal(given)
    from math_verify import verify
    from sympy import Eq, Expr

    if (one := _parse(expected)) is None or (two := _parse(given)) is None:
        return re.sub(r"(?<!\d) | (?!\d)", "", expected) == re.sub(r"(?<!\d) | (?!\d)", "", given)
    # Unless both are equations, `x = 5` stands for 5.
    if isinstance(two, Eq) and isinstance(one, Expr):
        two = two.rhs
    elif isinstance(one, Eq) and one.lhs.is_Symbol and isinstance(two, Expr):
        one = one.rhs
    elif isinstance(one, Eq) and isinstance(two, Eq) and one.lhs == two.lhs:
        one, two = one.rhs, two.rhs
    if all(isinstance(each, Expr) and each.is_number for each in (one, two)):
        try:
            return _numbers(one.doit(), two.doit(), max(_rounding(expected), _rounding(given)))
        except (TypeError, ValueError, ArithmeticError):  # not a number after all, such as 1/0
            return False
    return verify(one, two, numeric_precision=50, allow_set_relation_comp=True, timeout_seconds=NO_TIMEOUT)


def _numbers(one: Any, two: Any, tolerance: Fraction) -> bool:
    if one == two:
        return True
    if not (difference := one - two).is_Rational:
        # evalf raises its precision to get past a cancellation, so what is left of equal values is far smaller.
        return bool(abs(difference.evalf(30, maxn=300)) <= tolerance + Fraction(1, 10**200))
    return bool(abs(difference) <= tolerance)


def _rounding(answer: str) -> Fraction:
    """How far a long decimal may be from the value that it was rounded from."""
    if not _DECIMAL.fullmatch(answer) or len(answer.partition(".")[2].strip("0")) < ROUNDED_DIGITS:
        return Fraction(0)
    return Fraction(1, 2 * 10 ** len(answer.partition(".")[2].rstrip("0")))


@functools.lru_cache(256)
def _parse(latex: str) -> Any:
    """A sympy object whose decimals are exact, or None."""
    from latex2sympy2_extended import NormalizationConfig, normalize_latex
    from math_verify.parser import parse_latex_cached
    from sympy import Float, I, Rational

    repairs = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
    latex = (
        re.sub(r"(?<![\d.])(?<!\\frac)0+(?=\d)", "", latex).replace("%", r"\%").replace("°", r"\cdot\frac{\pi}{180}")
    )
    try:
        parsed = parse_latex_cached(normalize_latex(latex, repairs))
        exact = {number: Rational(str(number)) for number in parsed.atoms(Float)}
        return parsed.xreplace(exact | {symbol: I for symbol in parsed.free_symbols if symbol.name == "i"})
    except Exception:  # the parser raises plain Exception
        return None
