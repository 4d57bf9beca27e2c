"""Where a thinking model's thoughts end and its answer begins."""

import re
from typing import Any, Protocol

# Each opening tag, and its closing tag.
TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_TAG = re.compile("|".join(map(re.escape, [*TAGS, *TAGS.values()])))
_ANSWER_WRAPPER = re.compile(r"<\|(?:(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>")
_TAIL_TOKENS = 256  # how much of a prompt's end is searched for an open tag


def after_thoughts(reply: str) -> str | None:
    """The text after the thoughts, or None if one is unfinished. A lone closing tag ends one that the prompt opened."""
    start, awaited = 0, None
    for tag in _TAG.finditer(reply):
        if tag[0] in TAGS:
            awaited = awaited or TAGS[tag[0]]
        elif awaited in (None, tag[0]):
            start, awaited = tag.end(), None
    if awaited:
        return None
    return _ANSWER_WRAPPER.sub("", reply[start:]).lstrip() if start else reply


def names_a_tag(pattern: str) -> bool:
    """Whether a regular expression is about the thoughts themselves, as a format reward's is."""
    plain = pattern.replace("\\", "")
    return any(tag.lstrip("<[◁/") in plain for pair in TAGS.items() for tag in pair)


class _Sampled(Protocol):
    prompt_ids: list[int]
    output_ids: list[int]
    loss_mask: list[int]
    text: str


class ThoughtReader:
    """Finds in a sample's ids what its text lacks: a tag that the prompt opened, and tags that are special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        tags = "".join([*TAGS, *TAGS.values()])
        self._tag_ids = {index for index, text in special.items() if len(text) > 4 and text in tags}
        self._other_ids = special.keys() - self._tag_ids

    def read(self, sample: _Sampled) -> tuple[str, str | None]:
        """Returns the tag that was open when the last turn began, and the turn's text if it has special-token tags."""
        end = len(sample.loss_mask)
        while end and not sample.loss_mask[end - 1]:
            end -= 1
        start = end
        while start and sample.loss_mask[start - 1]:
            start -= 1
        turn = sample.output_ids[start:end]
        tagged = None
        if not self._tag_ids.isdisjoint(turn):
            tagged = self._tokenizer.decode([token for token in turn if token not in self._other_ids])
        before = sample.prompt_ids[-_TAIL_TOKENS:] + sample.output_ids[:start]
        return self._open_tag(before[-_TAIL_TOKENS:]), tagged

    def _open_tag(self, ids: list[int]) -> str:
        # Look only after the template's last special token: a tag in the user's message opens no thought.
        turn_start = max((place + 1 for place, token in enumerate(ids) if token in self._other_ids), default=0)
        text = self._tokenizer.decode(ids[turn_start:])
        if not (found := list(_TAG.finditer(text))) or (last := found[-1])[0] not in TAGS:
            return ""
        before, after = text[: last.start()], text[last.end() :]
        prefilled = after.startswith("\n") and (not before or before.endswith("\n"))
        return last[0] if prefilled or not after.strip() else ""
