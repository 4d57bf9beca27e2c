"""The limits on what users bring. docs/limits.md lists them in this order, and a test compares the two."""

import itertools
import json
from collections.abc import Callable, Iterable, Sized
from typing import Any

MIB, GIB = 1 << 20, 1 << 30

MAX_NESTING = 100  # lists and mappings within each other: in a config, a row or a request

MAX_CONFIG_BYTES = 1 * MIB
MAX_CONFIG_VALUES = 100_000  # this limit and the next count a YAML alias each time it is used
MAX_CONFIG_CHARACTERS = 4_000_000

MAX_DATASET_BYTES = 8 * GIB
MAX_JSON_ARRAY_BYTES = 1 * GIB  # a JSON array has to be parsed in one piece
MAX_FUNCTION_ROWS = 2_000_000  # so that an endless generator is refused within seconds
MAX_SAMPLER_STATE_BYTES = 16 * MIB  # it travels with every batch

MAX_PROMPT_BYTES = 16 * MIB  # of text; a context of a million tokens holds about 4 MiB

MAX_IMAGES = 16
MAX_PIXELS = 32_000_000
MAX_IMAGE_BYTES = 24 * MIB  # the files of one prompt, together

MAX_BODY_BYTES = 40 * MIB  # holds MAX_IMAGE_BYTES in base64, beside the ids of a long prompt
MAX_SEQUENCES = 4096  # of one request
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_REQUEST_PIXEL_BYTES = 2 * GIB  # this limit and the next count preprocessed images
MAX_QUEUED_PIXEL_BYTES = 4 * GIB

TOO_DEEP = f"is nested over {MAX_NESTING} levels deep"
TOO_LARGE = f"is over {MAX_PROMPT_BYTES // MIB} MiB of text, the most for a prompt"

PIECE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 32  # an upper bound on the extra tokens from a cut in mid-word, or a BOS token


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it {TOO_DEEP}")


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, which raises TooDeep for a value that later code could not walk."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    brackets = text.count("[") + text.count("{") if isinstance(text, str) else text.count(b"[") + text.count(b"{")
    level = [value] if brackets > MAX_NESTING and isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING):
        if not level:
            return value
        level = [item for each in level for item in _items(each) if isinstance(item, list | dict)]
    if level:
        raise TooDeep
    return value


def is_too_large(text: str) -> bool:
    return len(text) > MAX_PROMPT_BYTES or len(text.encode(errors="replace")) > MAX_PROMPT_BYTES


def surely_over(limit: int, text: str, encode: Callable[[str], Sized]) -> bool:
    """Whether a long text certainly has more than `limit` tokens. It tokenises only about that many.

    A tokenizer needs hundreds of bytes for each character, so the text is tokenised in chunks. After False, the text
    may still be over the limit.
    """
    if len(text) <= max(limit, PIECE_CHARACTERS):
        return False
    pieces = (text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
    return any(count > limit for count in itertools.accumulate(len(encode(each)) - _TOKENS_PER_CUT for each in pieces))


def _items(container: list[Any] | dict[Any, Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def config_excess(root: Any, content: Callable[[Any], Any]) -> str | None:
    """Which limit a config is over, if any. `content` gives a node's children as a list, or else its scalar.

    The walk ends at the first limit, so it is quick even where aliases repeat a node a billion times, or form a cycle.
    """
    pending, values, characters = [(root, 1)], 1, 0
    while pending:
        node, depth = pending.pop()
        inside = content(node)
        if isinstance(inside, list):
            if depth > MAX_NESTING:
                return TOO_DEEP
            if (values := values + len(inside)) > MAX_CONFIG_VALUES:
                return f"has over {MAX_CONFIG_VALUES:,} values, counting all that its aliases repeat"
            pending += [(child, depth + 1) for child in inside]
        elif isinstance(inside, str) and (characters := characters + len(inside)) > MAX_CONFIG_CHARACTERS:
            return f"has over {MAX_CONFIG_CHARACTERS:,} characters, counting all that its aliases repeat"
    return None
