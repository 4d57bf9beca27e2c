"""From a row's prompt and images to token ids."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from realsys.chat.messages import Tool, arguments_of, calls_of
from realsys.chat.template import ChatTemplate
from realsys.config import DataConfig
from realsys.data import images
from realsys.data.checks import check_rows
from realsys.data.dataset import Dataset, Row
from realsys.data.images import ImageFile
from realsys.data.rows import BadRow
from realsys.data.templates import Prompt, as_messages, parts_of, row_tools, templated_prompt, text_of
from realsys.limits import TOO_LARGE, is_too_large, surely_over
from realsys.models.source import is_vlm
from realsys.models.tokenizer import declared_end_tokens

if TYPE_CHECKING:
    from realsys.models.vision import ImageReader

_SLACK_TOKENS = 16  # for the special tokens that a tokenizer adds
_TOOL_GROWTH = 4  # a template may write a schema with indentation or tags
_CACHED_ROWS = 32  # a group's episodes start together, so a small cache is enough


class Prompts:
    def __init__(self, tokenizer: Any, settings: DataConfig, model_folder: str | None = None) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self.reader = _image_reader(model_folder) if model_folder and is_vlm(model_folder) else None
        processor, ends = self.reader and self.reader.processor, declared_end_tokens(model_folder or "", tokenizer)
        self.template = ChatTemplate(tokenizer, processor, settings.chat_template_kwargs, settings.tool_format, ends)
        # A processor's template places the images itself. Otherwise a mark in the text stands for each.
        self._in_parts = bool(processor and processor.chat_template)
        self._chat = settings.chat and self.template.exists
        self._encoded = functools.lru_cache(_CACHED_ROWS)(lambda pictures: [*map(images.encoded, pictures)])
        self._expanded = functools.lru_cache(_CACHED_ROWS)(self._expand)
        self.surveyed = 0  # rows measured by `too_long`; this shows the stall watchdog progress on a large dataset

    def prompt(self, row: Row) -> Prompt | None:
        """Text or chat messages, as the model is to get them. None for a workflow's row that has no prompt."""
        return self._prepare(row)[0]

    def images(self, row: Row) -> list[str]:
        """The row's images in base64, in prompt order."""
        return self._encoded(self._prepare(row)[1])[:] if self.reader else []

    def tools(self, row: Row) -> list[Tool]:
        """The schemas that the row shows to the model."""
        return row_tools(row, self._settings)

    def encode(self, row: Row) -> list[int]:
        prompt, pictures = self._prepare(row)
        if prompt is None:
            raise ValueError(f"the row has no {self._settings.prompt_key!r} (data.prompt_key)")
        return self._encode(prompt, pictures, self.tools(row))

    def encode_rendered(self, text: str, encoded: Sequence[str], templated: bool = True) -> list[int]:
        """Encode a chat template's output, or without `templated` plain text. `encoded` has its images in base64."""
        return self._ids(text, tuple(encoded), templated)

    def too_long(self, dataset: Dataset, limit: int) -> list[int]:
        """The rows whose prompts have more than `limit` tokens. Raises for those that the chat template refuses."""
        found = []
        overheads: dict[tuple[Any, ...], int] = {}

        def measure(index: int, row: Row) -> None:
            self.surveyed += 1
            prompt, pictures = self._prepare(row)
            if prompt is None:
                return
            roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
            tools = self.tools(row)
            # Many templates refuse a call whose arguments are not an object, so such a row is a kind of its own.
            calls = tuple(type(arguments_of(call)) for message in as_messages(prompt) for call in calls_of(message))
            kind = (roles, len(tools), calls, *map(images.shape, pictures))
            size = len(f"{prompt}{tools}".encode(errors="replace")) * (_TOOL_GROWTH if tools else 1)
            try:
                if self._surely_over(prompt, limit):
                    return found.append(index)
                # Avoid encoding most prompts. A token is at least a byte, so the byte count plus the overhead of the
                # template and of images of these sizes is an upper bound.
                if kind not in overheads:
                    overheads[kind] = len(self._encode(prompt, pictures, tools)) + _SLACK_TOKENS
                if overheads[kind] + size > limit and len(self._encode(prompt, pictures, tools)) > limit:
                    found.append(index)
            except Exception as error:  # a template may raise any type
                raise BadRow(f"has a prompt that can't be encoded: {error}") from None

        check_rows(dataset, measure)
        return found

    def surely_too_long(self, row: Row, limit: int) -> bool:
        """Whether the row's prompt is so far over `limit` tokens that it need not be encoded."""
        return self._surely_over(self.prompt(row) or "", limit)

    def _surely_over(self, prompt: Prompt, limit: int) -> bool:
        # Chat templates trim a message, and may leave out earlier thoughts.
        texts = (text_of(each).strip() for each in as_messages(prompt) if each["role"] != "assistant")
        return surely_over(limit, "".join(texts), functools.partial(self._tokenizer.encode, verbose=False))

    def _prepare(self, row: Row) -> tuple[Prompt | None, tuple[ImageFile, ...]]:
        settings = self._settings
        pictures: list[ImageFile] = []
        if (prompt := templated_prompt(row, settings, self._chat)) is None:
            return None, ()
        messages = as_messages(prompt)
        if self._chat and (settings.system_prompt or settings.template):
            own = row.get(settings.prompt_key)
            if isinstance(own, str) and self.template.is_rendered(own):
                raise BadRow(
                    "has a prompt that has been through the chat template, so data.system_prompt and data.template "
                    "can't apply; remove them, or give the prompt as messages"
                )
        if self.reader:
            folder = getattr(row, "folder", os.path.dirname(settings.train) if isinstance(settings.train, str) else "")
            messages, pictures = images.place_images(messages, row, settings.image_key, folder)
        if isinstance(prompt, str) and not (self._in_parts and self._chat):
            return self._flat(messages[0]), tuple(pictures)
        if not self._in_parts:
            messages = [message | {"content": self._flat(message)} for message in messages]
        return messages, tuple(pictures)

    def _flat(self, message: dict[str, Any]) -> str:
        parts = parts_of(message)
        if not self.reader and any(part["type"] != "text" for part in parts):
            raise BadRow("has an image, and the model reads none")
        mark = str(self.reader.processor.image_token) if self.reader else ""
        return "".join(part["text"] if part["type"] == "text" else mark for part in parts)

    def _encode(self, prompt: Prompt, pictures: tuple[ImageFile, ...], tools: list[Tool]) -> list[int]:
        encoded = tuple(self._encoded(pictures))
        if isinstance(prompt, str) and not self._chat:
            return self._ids(prompt, encoded, templated=False)
        if not self.template.exists:
            raise ValueError("it is a list of messages, and the model has no chat template")
        return self.encode_rendered(self.template.render_row(as_messages(prompt), tools).text, encoded)

    def _ids(self, text: str, encoded: tuple[str, ...], templated: bool) -> list[int]:
        if is_too_large(text):
            raise ValueError(f"it {TOO_LARGE}")
        first = self.template.begin_ids(text, templated)
        if encoded:
            return first + self._expanded(text, encoded)
        return first + self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _expand(self, text: str, encoded: tuple[str, ...]) -> list[int]:
        assert self.reader
        return self.reader.expand(text, encoded)


def _image_reader(model_folder: str) -> "ImageReader":
    from realsys.models.vision import ImageReader  # late, since it imports torch

    return ImageReader(model_folder)
