"""The evaluations that fit into a report: every question's scores, and first the texts of those that changed."""

import collections
import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from realsys.chat.messages import spoken
from realsys.data.saved_columns import MAX_COLUMNS, MAX_VALUE_CHARACTERS
from realsys.masking import mask_values
from realsys.report.record import Line, Record, is_number
from realsys.report.shown import (
    BYTES_PER_TOKEN,
    OVERHEAD_TOKENS,
    Conversations,
    failures_of,
    has_whole_digests,
    has_whole_extras,
    is_count,
    is_wanted,
    shown_metrics,
    spread,
)
from realsys.report.summary import rounded
from realsys.report.turns import CHARACTERS_PER_TOKEN, TurnReader
from realsys.rollout.eval_metrics import PASS_ROUNDING
from realsys.runs.folder.files import by_step

# Evaluations are read until one of these is reached, but always the two that the page compares at first.
MAX_EVALUATIONS, _MAX_ANSWERS, _MAX_BYTES = 40, 200_000, 200 << 20
_LEAST_ANSWERS = 24  # an answer is abridged if fewer than this many of its size would fit
_TITLE_CHARACTERS, _ASKED_CHARACTERS = 160, 2000
_FAILED = "failed"


class ScoredAnswer(NamedTuple):
    """What is kept of a line of `eval/` while the texts are chosen."""

    step: int
    line: int
    score: float | str | None  # the reward, _FAILED, or None if every reward gave None
    tokens: int
    shared: dict[Any, int]  # the tokens of its prompt, its columns and each image, which other answers may have too


@dataclass
class EvalQuestion:
    asked: str = ""  # the start of the prompt's last message
    answers: dict[int, list[ScoredAnswer]] = field(default_factory=dict)  # by step

    def verdict(self, step: int, pass_reward: float) -> str | None:
        """The page's rule: right if half of the samples pass, and failed if the failed ones could have decided that."""
        scores = [each.score for each in self.answers.get(step, ()) if each.score is not None]
        passed = sum(not isinstance(score, str) and score >= pass_reward - PASS_ROUNDING for score in scores)
        if not scores or 2 * passed >= len(scores):
            return "right" if scores else None
        return _FAILED if 2 * (passed + scores.count(_FAILED)) >= len(scores) else "wrong"

    def mean(self, step: int) -> float:
        rewards = [each.score for each in self.answers.get(step, ()) if isinstance(each.score, int | float)]
        return statistics.fmean(rewards) if rewards else 0.0

    def extremes(self, step: int) -> list[ScoredAnswer]:
        """The best and the worst sample, and one that failed."""
        answers = self.answers.get(step, [])
        scored = sorted((x for x in answers if isinstance(x.score, int | float)), key=lambda x: x.score or 0)
        return scored[:1] + scored[1:][-1:] + [each for each in answers if each.score == _FAILED][:1]


class Evaluations:
    def __init__(self, record: Record, wanted: list[range] | None) -> None:
        self._record, self._files = record, by_step(record.folder / "eval", ".jsonl")
        self.saved = list(self._files)
        self._wanted = [step for step in self.saved if is_wanted(step, wanted)] or self.saved
        # The two that the page compares at first.
        self._compared = self._wanted[:1] + self._wanted[-1:]
        if len(self._wanted) == 1:
            self._compared[0] = self.saved[max(0, self.saved.index(self._wanted[0]) - 1)]
        self._pass_reward = record.config.eval.pass_reward
        self._sets: dict[str, dict[int, EvalQuestion]] = {}  # by name, then by row
        self._image_tokens: dict[str, int] = {}

    def read(self, reader: TurnReader, max_tokens: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the index of the evaluations, and for each set a block of scores and one of texts."""
        steps, limit = self._read_scores(), max_tokens // _LEAST_ANSWERS
        count = sum(map(len, self._sets.values()))
        title_length = min(_TITLE_CHARACTERS, max_tokens // max(1, count))  # a quarter of the space at most
        chosen = self._choose(steps, max_tokens - count * title_length // CHARACTERS_PER_TOKEN, limit)
        texts, blocks = self._read_texts(reader, chosen, limit), {}
        for number, (name, questions) in enumerate(self._sets.items()):
            rows = sorted(questions)
            titles = _titles([questions[row].asked for row in rows], title_length)
            scores = [[[_shown(x.score) for x in questions[row].answers.get(at, ())] for at in steps] for row in rows]
            blocks[f"scores{number}"] = {"rows": rows, "titles": titles, "scores": scores}
            blocks[f"texts{number}"] = texts[name]
        index = {"sets": list(self._sets), "steps": steps, "saved": self.saved, "compared": self._compared}
        return index | {"pass_reward": self._pass_reward, "rounding": PASS_ROUNDING}, blocks

    def _read_scores(self) -> list[int]:
        """Returns the steps of the evaluations that it has read."""
        steps, answers, size = list[int](), 0, 0
        for step in dict.fromkeys([*self._compared, *spread(self._wanted), *spread(self.saved)]):
            is_full = len(steps) >= MAX_EVALUATIONS or answers >= _MAX_ANSWERS or size >= _MAX_BYTES
            if is_full and step not in self._compared:
                break
            steps.append(step)
            for number, line in self._lines(step):
                size += self._add(step, number, line)
                answers += 1
        return sorted(steps)

    def _lines(self, step: int) -> Iterator[tuple[int, Line]]:
        return self._record.numbered_lines(self._files[step], _is_answer)

    def _add(self, step: int, number: int, line: Line) -> int:
        """Returns about how many bytes the line has."""
        question = self._sets.setdefault(line.get("source", ""), {}).setdefault(line["row"], EvalQuestion())
        prompt, messages = line.get("prompt") or "", line.get("messages") or []
        if not question.asked:
            question.asked = (prompt if isinstance(prompt, str) else spoken(prompt[-1]))[:_ASKED_CHARACTERS]
        self._image_tokens |= {k: len(url) // BYTES_PER_TOKEN for k, url in line.get("thumbnails", {}).items()}
        digests = [digest for each in (line, *messages) for digest in each.get("image_digests", [])]
        shared: dict[Any, int] = {digest: self._image_tokens.get(digest, 0) for digest in digests}
        written = json.dumps(prompt, ensure_ascii=False)
        shared[hash(written)] = len(written) // CHARACTERS_PER_TOKEN
        if columns := "".join(itertools.chain(*_shown_columns(line))):
            shared[line.get("source"), line["row"]] = len(columns) // CHARACTERS_PER_TOKEN
        characters = sum(len(spoken(each)) for each in messages) or len(line.get("text") or line.get("error", ""))
        score = _FAILED if "error" in line else line["reward"]
        if score is None and "text" in line:  # only a scored answer is saved with its text
            self._record.note_damage(self._files[step], number)
        tokens = characters // CHARACTERS_PER_TOKEN + OVERHEAD_TOKENS
        question.answers.setdefault(step, []).append(ScoredAnswer(step, number, score, tokens, shared))
        return len(written) + characters + sum(map(len, line.get("thumbnails", {}).values()))

    def _choose(self, steps: list[int], max_tokens: int, limit: int) -> set[tuple[int, int]]:
        """The step and line of each answer whose text the page gets."""
        questions, chosen, counted, total = self._by_interest(), set[tuple[int, int]](), set[Any](), 0

        def compared(question: EvalQuestion) -> list[ScoredAnswer]:
            return [each for step in dict.fromkeys(self._compared) for each in question.extremes(step)]

        def around_changes(question: EvalQuestion) -> list[ScoredAnswer]:
            verdicts = {step: question.verdict(step, self._pass_reward) for step in steps}
            around = {step for a, b in itertools.pairwise(steps) if verdicts[a] != verdicts[b] for step in (a, b)}
            return [each for step in around for each in question.extremes(step)]

        def everything(question: EvalQuestion) -> list[ScoredAnswer]:
            return [each for answers in question.answers.values() for each in answers]

        # Each pass stops at this share of the space, and takes a question's answers together or not at all.
        for answers_of, share in ((compared, 0.6), (around_changes, 0.85), (compared, 1), (everything, 1)):
            for question in questions:
                new = [each for each in answers_of(question) if (each.step, each.line) not in chosen]
                shared = {key: tokens for each in new for key, tokens in each.shared.items() if key not in counted}
                tokens = sum(min(limit, each) for each in (*shared.values(), *(each.tokens for each in new)))
                if max_tokens > 0 and total + max(tokens, OVERHEAD_TOKENS * len(new)) <= share * max_tokens:
                    chosen.update((each.step, each.line) for each in new)
                    counted.update(shared)
                    total += tokens
        return chosen

    def _by_interest(self) -> list[EvalQuestion]:
        """Those that changed or failed come first. Sets and kinds of change take turns, the largest changes first."""
        kinds = collections.defaultdict[tuple[Any, ...], list[EvalQuestion]](list)
        for name, questions in self._sets.items():
            for question in questions.values():
                kinds[(name, *(question.verdict(step, self._pass_reward) for step in self._compared))].append(question)
        ranked = []
        for (_, before, after), of_kind in kinds.items():
            of_kind.sort(key=lambda each: -abs(each.mean(self._compared[1]) - each.mean(self._compared[0])))
            wait = 1 if before != after or after == _FAILED else 20 if after == "right" else 4  # turns between two
            ranked += [(place * wait, question) for place, question in enumerate(of_kind)]
        return [question for _, question in sorted(ranked, key=lambda each: each[0])]

    def _read_texts(self, reader: TurnReader, chosen: set[tuple[int, int]], limit: int) -> dict[str, dict[str, Any]]:
        """For each set its block, in which `answers[row][step]` lists the samples that have their text.

        Only a row with such a sample has its `columns`, so the budget for texts covers them.
        """
        conversations = {name: Conversations() for name in self._sets}
        columns = {name: dict[int, list[tuple[str, str]]]() for name in self._sets}
        answers, thumbnails = {name: dict[int, dict[int, list[Any]]]() for name in self._sets}, dict[str, str]()
        for step in sorted({step for step, _ in chosen}):
            of_row, last = dict[str, str](), None  # a row's thumbnails are on its first lines, chosen or not
            for number, line in self._lines(step):
                name, row = place = line.get("source", ""), line["row"]
                of_row, last = (of_row if place == last else {}) | line.get("thumbnails", {}), place
                known = self._sets.get(name, {}).get(row, EvalQuestion()).answers.get(step, [])
                # A live run may have written the file anew since its scores were read.
                if (step, number) not in chosen or number not in (lines := [each.line for each in known]):
                    continue
                shown = conversations[name].add(*reader.of_answer(line), limit)
                shown |= {"sample": lines.index(number), "failures": failures_of(line), "metrics": shown_metrics(line)}
                shown |= {"length": line.get("tokens"), "error": mask_values(line.get("error"))}
                answers[name].setdefault(row, {}).setdefault(step, []).append(shown)
                thumbnails |= of_row
                if pairs := _shown_columns(line):
                    columns[name][row] = pairs
        return {
            name: {"answers": answers[name], "columns": columns[name], **conversations[name].shared(thumbnails)}
            for name in self._sets
        }


def _shown_columns(line: Line) -> list[tuple[str, str]]:
    """Names and values as text. Lines of older run folders have none."""

    def text(value: Any) -> str:
        value = mask_values(value)
        return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:MAX_VALUE_CHARACTERS]

    return [(text(name), text(value)) for name, value in itertools.islice(line.get("columns", {}).items(), MAX_COLUMNS)]


def _shown(score: float | str | None) -> float | str | None:
    return score if isinstance(score, str) else rounded(score, 11)  # enough to compare as the metrics do


def _titles(questions: list[str], length: int) -> list[str]:
    """The start of each question, after any long instruction with which all of them begin."""
    first, last = min(filter(None, questions), default=""), max(questions, default="")
    common = first[: next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), 0)]
    skipped = max(common.rfind(" "), common.rfind("\n")) + 1
    if skipped < _TITLE_CHARACTERS // 4:
        return [" ".join(each.split())[:length] for each in questions]
    return [each and ("… " + " ".join(each[skipped:].split()))[:length] for each in questions]


def _is_answer(line: Line) -> bool:
    prompt, messages = line["prompt"], line.get("messages", [])
    return (
        (line["reward"] is None or (is_number(line["reward"]) and "text" in line))
        and isinstance(line.get("error", ""), str)
        and isinstance(line.get("columns", {}), dict)
        and is_count(line.get("tokens", 0))
        and (prompt is None or isinstance(prompt, str) or _are_messages(prompt))
        and _are_messages(messages)
        and has_whole_extras(line)
    )


def _are_messages(messages: Any) -> bool:
    """`spoken` raises for a content or a call of the wrong form."""
    return isinstance(messages, list) and all(
        isinstance(each["role"], str) and isinstance(spoken(each), str) and has_whole_digests(each) for each in messages
    )
