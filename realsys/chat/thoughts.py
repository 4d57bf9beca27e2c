"""Where a thinking model's thoughts end and its answer begins."""

import re
from collections.abc import Iterable
from typing import Any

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
_ALL_TAGS = "".join([*TAGS, *TAGS.values()])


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
    answer = _ANSWER_WRAPPER.sub("", reply[start:])
    return answer.lstrip() if start else answer


def names_a_tag(pattern: str, own_tags: Iterable[str] = ()) -> bool:
    """Whether a regular expression is about the thoughts themselves, as a format reward's is."""
    plain = pattern.replace("\\", "")
    if _ANSWER_WRAPPER.search(plain) or any(tag in plain for tag in own_tags):
        return True
    return any(tag.lstrip("<[◁/") in plain for pair in TAGS.items() for tag in pair)


def tag_ids(tokenizer: Any, ids: Iterable[int]) -> set[int]:
    """Those of the special `ids` that are a thought's tag, or a part of one."""
    return {token for token in ids if len(text := tokenizer.decode([token])) > 4 and text in _ALL_TAGS}


def open_tag(turn: str) -> str:
    """The tag of a thought that is open at the end of a prompt, or "". `turn` is the prompt's last stretch of text."""
    if not (found := list(_TAG.finditer(turn))) or (last := found[-1])[0] not in TAGS:
        return ""
    before, after = turn[: last.start()], turn[last.end() :]
    prefilled = after.startswith("\n") and (not before or before.endswith("\n"))
    return last[0] if prefilled or not after.strip() else ""
