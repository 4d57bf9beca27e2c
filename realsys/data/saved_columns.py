"""The columns of a row that are saved with its evaluation answers, so that a reader sees the expected answer."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from realsys.config.data import DataConfig
from realsys.data.images import looks_like_image
from realsys.data.templates import prompt_column, template_columns
from realsys.masking import MASK, SECRET_NAME, mask

MAX_COLUMNS, MAX_VALUE_CHARACTERS = 12, 300
_MAX_NAME_CHARACTERS, _MAX_ITEMS, _MAX_DEPTH = 80, 20, 3
_ANSWER_WORDS = ("answer", "solution", "ground_truth")


def saved_columns(row: Any, settings: DataConfig) -> dict[str, Any]:
    """The small values that the prompt does not show, likely answers first. Nested ones have dotted names."""
    elsewhere = {prompt_column(row, settings), settings.tools_key, settings.image_key, "image", "images"}
    elsewhere |= set(template_columns(settings.template or ""))
    found = list(_flattened({name: value for name, value in row.items() if name not in elsewhere}))
    found.sort(key=lambda each: not any(word in each[0].lower() for word in _ANSWER_WORDS))
    return dict(found[:MAX_COLUMNS])


def _flattened(columns: Mapping[Any, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    for key, value in columns.items():
        if value is None or looks_like_image(value) or len(name := _short(f"{prefix}{key}")) > _MAX_NAME_CHARACTERS:
            continue
        if SECRET_NAME.search(str(key)) and not str(key).lower().startswith("answer"):  # such as ARC's answerKey
            yield name, MASK
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{name}.", depth + 1) if depth < _MAX_DEPTH else ()
        elif not isinstance(value, list):
            yield from [(name, plain)] if (plain := _plain(value)) is not None else ()
        elif len(value) <= _MAX_ITEMS and None not in (items := [_plain(each) for each in value]):
            text = json.dumps(items, ensure_ascii=False)
            yield name, items if len(text) <= MAX_VALUE_CHARACTERS else _short(text)


def _plain(value: Any) -> str | float | None:
    """None for anything but text, a number or a truth value."""
    if isinstance(value, str):
        return None if looks_like_image(value) else _short(value)
    if isinstance(value, int):  # neither msgpack nor JavaScript holds every integer
        return value if abs(value) < 1 << 53 else _short(str(value))
    return float(value) if isinstance(value, float) and math.isfinite(value) else None


def _short(text: str) -> str:
    """Masks before it cuts, since half a secret would not be found. A worked solution has its answer at the end."""
    text, third = mask(text).encode(errors="replace").decode(), MAX_VALUE_CHARACTERS // 3
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[: third - 3]} … {text[-2 * third :]}"
