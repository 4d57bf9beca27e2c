"""Finding the final answer in a reply, or in a dataset's worked solution."""

import re

from realsys.rewards.math_equality import MAX_CHARACTERS, NO_TIMEOUT, is_word, plain_exponents, time_limit

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\], ]|\\q?quad|\\text|[{}]|and|or)*")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHES = re.compile(r"####[ \t]*(\\?\$?-?\d[\d,]*(?:\.\d+)?)\.?[ \t]*$", re.MULTILINE)  # GSM8K's, not Markdown's
_STATED = re.compile(r"\banswer(?:\**:| is\b:?)[\s*]*", re.IGNORECASE)
# What follows a stated answer without changing it: a reason, or after a unit the circumstances ("72 clips in 2 days").
_AFTERTHOUGHT = re.compile(
    r"[,;]?\s+\(?(?:since|because|as|which|given)\b|(?<=[a-z]{2}),?\s+(?:after|during|for|from|in|on|over|with)\b"
)
_SCALE = re.compile(r"\$? ?(%|percent\b|thousand\b|[mb]illion\b)")
_NOT_PROSE = re.compile(
    r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+|\b(?:and|or|sin|cos|tan|log|pi)\b"
)


def boxes(text: str) -> list[str]:
    """The contents of the last box and of any boxes listed directly before it, in order."""
    found: list[str] = []
    limit = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content, end = _argument(text, box.end())
        if found and (end > limit or not _BETWEEN_BOXES.fullmatch(text, end, limit)):
            break
        if content is None:  # it was cut off, and the boxes before it are not the final answer
            return [""]
        if content.strip():  # an empty box only quotes the prompt's instruction
            found.insert(0, content)
            limit = box.start()
    return found


def final_answer(text: str) -> str:
    """The final answer in `text`, or "" if there is none."""
    if found := boxes(text) or _HASHES.findall(text):
        return found[-1]
    text = (_TAGGED.findall(text) or [text])[-1].strip()
    if stated := list(_STATED.finditer(text)):
        sentence = re.split(r"\n|(?<![ap]\.m)\.\s", text[stated[-1].end() :], maxsplit=1)[0].strip("* .")
        if re.match(r"not\b", sentence):
            return ""
        shortened = _AFTERTHOUGHT.split(sentence.replace("** ", " "), maxsplit=1)[0].strip("* ")
        if answer := _answer_in(shortened if re.search(r"\d", shortened) else sentence):
            return answer
    return _answer_in(text)


def _answer_in(text: str) -> str:
    if _is_bare(text):
        return text
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    # math-verify's search is slower than linear, and a result comes at the end.
    text = plain_exponents(text[-4 * MAX_CHARACTERS :], delimiter="$")
    as_written = NormalizationConfig(
        basic_latex=False, units=False, malformed_operators=False, nits=False, boxed="none"
    )
    kinds, found = [LatexExtractionConfig(normalization_config=as_written), ExprExtractionConfig()], []
    with time_limit():
        found = parse(text, kinds, parsing_timeout=NO_TIMEOUT)
    if not (answer := next((each for each in found if isinstance(each, str)), "")):
        return ""
    scale = _SCALE.match(text.rpartition(answer)[2])  # math-verify drops a trailing "%" or "million"
    return f"{answer} {scale[1]}" if scale else answer


def _is_bare(text: str) -> bool:
    """Whether the text is only an answer: a few words, or maths with at most a unit after it."""
    if len(text) > MAX_CHARACTERS or ("\n" in text and "\\begin" not in text):
        return False
    rest = _NOT_PROSE.sub(" ", text)
    words = [word for word in re.finditer(r"[^\W\d_]{2,}", rest) if is_word(word[0])]
    if not re.search(r"[\d$]", rest):
        return len(words) < 4
    return not words or not re.search(r"(?<!\^)[\d$]", rest[words[0].end() :])


def _argument(text: str, start: int) -> tuple[str | None, int]:
    """A LaTeX command's argument and its end. None if its brace is never closed."""
    if not text.startswith("{", start):
        bare = re.compile(r"[^\s$]*").match(text, start)
        assert bare
        return bare[0], bare.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()], brace.end()
    return None, len(text)
