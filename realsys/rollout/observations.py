"""What a tool or an environment returns, as the content of a chat message."""

import json
import sys
from typing import Any

from realsys.chat.messages import Message
from realsys.clients.messages import inline

Part = dict[str, Any]


def is_content(value: Any) -> bool:
    """Whether `value` is text, a PIL image, or a list of text, images and parts in OpenAI's or TRL's form."""
    listed = _listed(value)
    in_parts = any(map(_is_part, listed)) and all(_is_part(each) or isinstance(each, str) for each in listed)
    return in_parts or isinstance(value, str)


def as_content(value: Any) -> str | list[Part]:
    """Text, or OpenAI's parts. Any other value is written as JSON, followed by the images within it."""
    if is_content(value) and not isinstance(value, str):
        return list(map(_as_part, _listed(value)))
    images: list[Part] = []

    def describe(other: Any) -> str:
        if not _is_pil_image(other):
            return str(other)
        images.append(_as_part(other))
        return f"[image {len(images)}]"

    text = _valid(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=describe))
    return [_as_part(text), *images] if images else text


def as_observed_messages(observation: Any) -> list[Message]:
    listed = isinstance(observation, list) and observation
    if listed and all(isinstance(each, dict) and "role" in each for each in observation):
        return list(map(with_inline_images, observation))
    return [{"role": "user", "content": as_content(observation)}]


def with_inline_images(message: Message) -> Message:
    """Convert TRL's image parts, which may hold PIL images, to OpenAI's."""
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [_as_part(each) if _is_part(each) else each for each in content]}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_pil_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # an optional dependency, which whoever made an image has imported
    return pillow is not None and isinstance(value, pillow.Image)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return _is_pil_image(value)
    kind = value.get("type")
    if kind == "text":  # with other keys it is a tool's own record, which the model is to see whole
        return isinstance(value.get("text"), str) and value.keys() <= {"type", "text", "cache_control", "annotations"}
    return kind in ("image", "image_url") and value.get(kind) is not None


def _as_part(value: Any) -> Part:
    if isinstance(value, str) or (isinstance(value, dict) and value["type"] == "text"):
        return {"type": "text", "text": _valid(value if isinstance(value, str) else value["text"])}
    image = value[value["type"]] if isinstance(value, dict) else value
    image = image.get("url") if isinstance(image, dict) else image
    return {"type": "image_url", "image_url": {"url": inline(image)}}


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()  # a program's output may hold undecodable bytes
