"""Splits a trained sample's tokens, or an evaluation's messages, into the turns that the page shows.

A turn is `{"role", "parts"}`. A part has a `kind`: text, thought, call, malformed (call), markup (the chat template's),
image, or gap (left out for space). It has `text`, or for trained tokens `ids` with a list each of probabilities and
versions. An image has its `digest`, and a gap its `size` in tokens.
"""

import bisect
import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from realsys.chat.formats import HERMES
from realsys.chat.messages import Message, calls_of, function_of
from realsys.chat.parser import Grammar, Parser
from realsys.chat.thoughts import TAGS
from realsys.chat.traits import SAMPLE_TOOL
from realsys.report.record import Line
from realsys.report.summary import rounded
from realsys.report.vocabulary import Vocabulary

ShownTurn = dict[str, Any]
ShownPart = dict[str, Any]

CHARACTERS_PER_TOKEN = 4
_IMAGE_TOKENS = 250  # what an image counts as when a conversation is abridged
_PER_TOKEN = ("ids", "p", "versions")
_ANY_TAG = re.compile("|".join(map(re.escape, [*TAGS, *TAGS.values()])))
_MAY_HAVE_TAG = re.compile(r"[<\[{◁]")


class TurnReader:
    """Without a `vocabulary`, tokens are shown by their ids, and only the common tags mark thoughts and calls."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary

    @functools.cached_property
    def _common(self) -> Grammar:
        return Grammar(HERMES)

    def of_sample(self, line: Line) -> tuple[list[ShownTurn], list[ShownTurn]]:
        """The turns of a line of `rollouts/`: those of its prompt, and the rest."""
        ids, vocabulary = line["output_ids"], self._vocabulary
        text, turns = self._given(line["prompt_ids"], "prompt")
        first, start = len(turns) - _awaits_reply(turns), 0
        for is_trained, run in itertools.groupby(line.get("loss_mask") or [1] * len(ids), bool):
            span = slice(start, start := start + len(list(run)))
            if not is_trained:
                called = any(part["kind"] in ("call", "malformed") for turn in turns[-1:] for part in turn["parts"])
                text, given = self._given(ids[span], "tool" if called else "environment")
                if called and given and given[0]["role"] == "user":  # many templates give results the user's role
                    given[0]["role"] = "tool"
                turns += given
                continue
            if not _awaits_reply(turns):
                turns.append({"role": "assistant", "parts": []})
            turns[-1]["parts"] += self._trained(line, span, vocabulary.template.opening(text) if vocabulary else "")
        if not vocabulary and turns[first:]:
            turns[first]["parts"].insert(0, {"kind": "text", "text": line.get("text", "")})
        _place_images(turns, first, line.get("image_digests", []))
        return turns[:first], turns[first:]

    def of_answer(self, line: Line) -> tuple[list[ShownTurn], list[ShownTurn]]:
        """The same for a line of `eval/`."""
        prompt = line.get("prompt") or []
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        before = [self._message(each) for each in messages]
        _place_images(before, len(before), line.get("image_digests", []))
        own = [{"role": "assistant", "content": line["text"]}] if "text" in line else []
        return before, [self._message(each) for each in line.get("messages") or own]

    def _message(self, message: Message) -> ShownTurn:
        content, parts = message.get("content") or "", list[ShownPart]()
        if thought := message.get("reasoning_content"):
            parts.append({"kind": "thought", "text": str(thought)})
        for each in content if isinstance(content, list) else [{"type": "text", "text": str(content)}]:
            text = each.get("text", "")
            if each["type"] != "text":
                parts.append({"kind": "image", "digest": None})
            elif message["role"] == "assistant":
                parts += [{"kind": kind, "text": text[span]} for kind, span in self._spans(text)]
            elif text:
                parts.append({"kind": "text", "text": text})
        for call in map(function_of, calls_of(message)):
            parts.append({"kind": "call", "text": f"{call['name']}({call.get('arguments', '')})"})
        parts += [{"kind": "image", "digest": digest} for digest in message.get("image_digests", [])]
        return {"role": message["role"], "parts": parts}

    def _trained(self, line: Line, span: slice, opening: str) -> list[ShownPart]:
        ids, vocabulary = line["output_ids"][span], self._vocabulary
        chances = [rounded(math.exp(min(0.0, logprob)), 3) for logprob in line["logprobs"][span]]
        whole = {"kind": "text", "ids": ids, "p": chances, "versions": line["versions"][span], "joined": {}}
        if not vocabulary:
            return [whole]
        joined = whole["joined"] = vocabulary.joined(ids)
        pieces = [joined[place] if place in joined else vocabulary.piece(token) for place, token in enumerate(ids)]
        ended = ids[-1] in vocabulary.template.end_ids
        starts = list(itertools.accumulate(map(len, pieces[:-1]), initial=0))
        spans = list(self._spans("".join(pieces[: len(ids) - ended]), opening)) or [("text", slice(0, 0))]
        bounds = [*(bisect.bisect_left(starts, each.start) for _, each in spans), len(ids)]
        ranges = zip(spans, itertools.pairwise(bounds), strict=True)
        return [_sliced(whole, low, high) | {"kind": kind} for (kind, _), (low, high) in ranges if low < high]

    def _spans(self, text: str, opening: str = "") -> Iterator[tuple[str, slice]]:
        """Cover a reply with its thoughts, its calls and the text between them. White space joins the span before."""
        starts, end = list[tuple[str, int]](), 0
        for low, high, kind in sorted(self._marked(text, opening)):
            if low >= end:
                starts += [("text", end)] if text[end:low].strip() else []
                if kind != "thought" or not starts or starts[-1][0] != kind:
                    starts.append((kind, low if starts else 0))
                end = high
        if text[end:].strip() or (text and not starts):
            starts.append(("text", len(text) - len(text[end:].lstrip()) if end else 0))
        for (kind, low), (_, high) in itertools.pairwise([*starts, ("", len(text))]):
            yield kind, slice(low, high)

    def _marked(self, text: str, opening: str) -> list[tuple[int, int, str]]:
        """Where the parser's thoughts and calls lie in a reply. A thought includes its tags."""
        found, end = list[tuple[int, int, str]](), 0
        if not opening and not _MAY_HAVE_TAG.search(text):
            return found
        tools = [SAMPLE_TOOL]  # a run does not save its tools, and the parser looks for calls only if it has one
        with contextlib.suppress(ValueError, RecursionError):
            own = self._vocabulary and self._vocabulary.template.parser(tools, opening)
            parsed = (own or Parser(self._common, tools, opening)).finish(text, cut_off=True)
            opened = tag.end() if (tag := _ANY_TAG.search(text)) and tag[0] in TAGS else 0
            for piece in [parsed.thoughts] if parsed.thoughts in text else parsed.thoughts.split("\n"):
                if piece.strip() and (at := text.find(piece, max(end, opened))) >= 0:
                    end = at + len(piece)
                    found.append((*_with_tags(text, at, end), "thought"))
            end = found[0][1] if found and not text[: found[0][0]].strip() else 0
            for call in parsed.calls:
                if call.text and (at := text.find(call.text, end)) >= 0:
                    end = at + len(call.text)
                    found.append((at, end, "call" if call.name else "malformed"))
        return found

    def _given(self, ids: list[int], role: str) -> tuple[str, list[ShownTurn]]:
        """The text and the turns of tokens that are not trained. `role` is that of text before any role's header."""
        if not (vocabulary := self._vocabulary):
            return "", [{"role": role, "parts": [{"kind": "text", "text": " ".join(map(str, ids))}]}]
        text, special = vocabulary.decode_shared(tuple(ids)), vocabulary.special_pattern(ids)
        turns, waiting = list[ShownTurn](), list[ShownPart]()
        for own_role, header, body in vocabulary.split_at_roles(text):
            parts = [*waiting, {"kind": "markup", "text": header}]
            for kind, span in self._spans(body) if own_role == "assistant" else [("text", slice(None))]:
                if kind == "text":
                    parts += _without_markup(body[span], special, vocabulary.image_token)
                else:
                    parts.append({"kind": kind, "text": body[span]})
            parts = [part for part in parts if part.get("text") != ""]
            waiting = [] if own_role or any(part["kind"] != "markup" for part in parts) else parts
            if parts and not waiting:
                turns.append({"role": own_role or role, "parts": parts})
        return text, turns + ([{"role": role, "parts": waiting}] if waiting else [])


def size_of(turns: list[ShownTurn]) -> int:
    """About how many tokens the turns have."""
    return sum(_size(part) for turn in turns for part in turn["parts"])


def digests_of(turns: list[ShownTurn]) -> set[str]:
    return {part["digest"] for turn in turns for part in turn["parts"] if part.get("digest")}


def abridged(turns: list[ShownTurn], tokens: int) -> list[ShownTurn]:
    """About `tokens` tokens from the start and the end, with a gap that says how many are left out between them."""
    if (total := size_of(turns)) <= tokens:
        return turns
    head_end, tail_start, end, kept = tokens // 2, total - tokens // 2, 0, []
    for turn in turns:
        parts = []
        for part in turn["parts"]:
            start, end = end, end + _size(part)
            if start < head_end:
                parts.append(_sliced(part, 0, head_end - start))
            if start <= head_end < end:
                parts.append({"kind": "gap", "size": tail_start - head_end})
            if end > tail_start and ("digest" not in part or start >= head_end):
                parts.append(_sliced(part, max(0, tail_start - start), end - start))
        kept += [turn | {"parts": parts}] if parts else []
    return kept


def packed(turns: list[ShownTurn]) -> list[ShownTurn]:
    """As the page gets them: with each run of equal versions as the version and a count."""

    def pack(part: ShownPart) -> ShownPart:
        runs = [[version, len(list(run))] for version, run in itertools.groupby(part.get("versions", ()))]
        return part | {"versions": runs} if runs else part

    return [turn | {"parts": [*map(pack, turn["parts"])]} for turn in turns]


def _size(part: ShownPart) -> int:
    if "ids" in part:
        return len(part["ids"])
    return math.ceil(len(part["text"]) / CHARACTERS_PER_TOKEN) if "text" in part else _IMAGE_TOKENS * ("digest" in part)


def _sliced(part: ShownPart, low: int, high: int) -> ShownPart:
    if "ids" in part:
        joined = {place - low: text for place, text in part["joined"].items() if low <= place < high}
        return part | {name: part[name][low:high] for name in _PER_TOKEN} | {"joined": joined}
    if "text" in part:
        return part | {"text": part["text"][low * CHARACTERS_PER_TOKEN : high * CHARACTERS_PER_TOKEN]}
    return part


def _awaits_reply(turns: list[ShownTurn]) -> bool:
    """Whether the last turn is the assistant's header, with any prefill, which trained tokens then continue."""
    return bool(turns) and turns[-1]["role"] == "assistant"


def _with_tags(text: str, low: int, high: int) -> tuple[int, int]:
    before, after = text[:low].rstrip(), text[high:].lstrip()
    low = next((len(before) - len(tag) for tag in TAGS if before.endswith(tag)), low)
    return low, next((len(text) - len(after) + len(tag) for tag in TAGS.values() if after.startswith(tag)), high)


def _without_markup(text: str, special: re.Pattern[str], image_token: str) -> list[ShownPart]:
    """Tell the words from special tokens and the space around them. A run of image tokens becomes one image."""
    parts = list[ShownPart]()
    for place, piece in enumerate(special.split(text)):
        if place % 2 and image_token and image_token in piece:
            runs = re.findall(f"(?:{re.escape(image_token)})+", piece)
            parts.append({"kind": "image", "digest": None, "runs": len(runs)})
        elif place % 2 or not _ANY_TAG.sub("", piece).strip():
            parts.append({"kind": "markup", "text": piece})
        else:
            before, words, after = piece.partition(piece.strip())
            parts += [{"kind": "markup", "text": before}, {"kind": "text", "text": words}]
            parts.append({"kind": "markup", "text": after})
    return parts


def _place_images(turns: list[ShownTurn], prompt_turns: int, digests: list[str]) -> None:
    """Give the images their digests, in order. Those that have no place go to the last image, or end the prompt.

    Several runs of image tokens in a row are several images, or for some models the tiles of one. The count tells.
    """
    places = [part for turn in turns for part in turn["parts"] if part["kind"] == "image"]
    is_run_each = sum(part.get("runs", 1) for part in places) == len(digests)
    left = iter(digests)
    for turn in turns:
        parts = []
        for part in turn["parts"]:
            if part["kind"] != "image":
                parts.append(part)
                continue
            count = len(digests) if part is places[-1] else part.get("runs", 1) if is_run_each else 1
            own: list[str | None] = list(itertools.islice(left, count))
            parts += [{"kind": "image", "digest": digest} for digest in own or [None]]
        turn["parts"] = parts
    for turn in turns[:prompt_turns][-1:]:
        turn["parts"] += [{"kind": "image", "digest": digest} for digest in left]
