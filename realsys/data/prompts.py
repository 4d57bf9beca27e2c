"""From a row's prompt and images to token ids."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from realsys.config import DataConfig
from realsys.data import images
from realsys.data.checks import check_rows
from realsys.data.dataset import Dataset, Row
from realsys.data.images import Picture
from realsys.data.rows import BadRow
from realsys.data.templates import Prompt, as_messages, parts_of, templated_prompt, text_of
from realsys.limits import TOO_LARGE, is_too_large, surely_over
from realsys.models.source import is_vlm

if TYPE_CHECKING:
    from realsys.models.vision import ImageReader

_SLACK_TOKENS = 16  # for the special tokens that a tokenizer adds
_CACHED_ROWS = 32  # a group's episodes start together, so a small cache is enough


class Prompts:
    def __init__(self, tokenizer: Any, settings: DataConfig, model_folder: str | None = None) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self.reader = _image_reader(model_folder) if model_folder and is_vlm(model_folder) else None
        # A processor's template takes contents in parts, and a tokenizer's takes text.
        self._in_parts = bool(self.reader and self.reader.processor.chat_template)
        self.templater = self.reader.processor if self.reader and self._in_parts else tokenizer
        self._chat = settings.chat and bool(self.templater.chat_template)
        self._encoded = functools.lru_cache(_CACHED_ROWS)(lambda pictures: [*map(images.encoded, pictures)])
        self._expanded = functools.lru_cache(_CACHED_ROWS)(self._expand)
        self.surveyed = 0  # rows measured by `too_long`; this shows the stall watchdog progress on a large dataset

    def prompt(self, row: Row) -> Prompt | None:
        """Text or chat messages, as the model is to get them. None for a workflow's row that has no prompt."""
        return self._prepare(row)[0]

    def images(self, row: Row) -> list[str]:
        """The row's images in base64, in prompt order."""
        return self._encoded(self._prepare(row)[1])[:] if self.reader else []

    def encode(self, row: Row) -> list[int]:
        prompt, pictures = self._prepare(row)
        if prompt is None:
            raise ValueError(f"the row has no {self._settings.prompt_key!r} (data.prompt_key)")
        return self._encode(prompt, pictures)

    def encode_rendered(self, text: str, encoded: Sequence[str]) -> list[int]:
        """Encode a chat template's output. `encoded` has its images in base64."""
        first = self._tokenizer.bos_token  # a processor adds BOS, unless its template already has
        return self._ids(text, tuple(encoded), special=self._in_parts and not (first and text.startswith(first)))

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
            kind = (roles, *map(images.shape, pictures))
            try:
                if self._surely_over(prompt, limit):
                    return found.append(index)
                # Avoid encoding most prompts. A token is at least a byte, so the byte count plus the overhead of the
                # template and of images of these sizes is an upper bound.
                if kind not in overheads:
                    overheads[kind] = len(self._encode(prompt, pictures)) + _SLACK_TOKENS
                if overheads[kind] + len(str(prompt).encode()) > limit and len(self._encode(prompt, pictures)) > limit:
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

    def _prepare(self, row: Row) -> tuple[Prompt | None, tuple[Picture, ...]]:
        settings = self._settings
        pictures: list[Picture] = []
        if (prompt := templated_prompt(row, settings, self._chat)) is None:
            return None, ()
        messages = as_messages(prompt)
        if self.reader:
            folder = getattr(row, "folder", os.path.dirname(settings.train))
            messages, pictures = images.place_images(messages, images.column_images(row, settings.image_key), folder)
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

    def _encode(self, prompt: Prompt, pictures: tuple[Picture, ...]) -> list[int]:
        encoded = tuple(self._encoded(pictures))
        if isinstance(prompt, str) and not self._chat:
            return self._ids(prompt, encoded, special=True)
        if not self.templater.chat_template:
            raise ValueError("it is a list of messages, and the model has no chat template")
        messages = as_messages(prompt)
        prefilled = messages[-1]["role"] == "assistant"
        options: dict[str, Any] = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        options |= self._settings.chat_template_kwargs
        return self.encode_rendered(self.templater.apply_chat_template(messages, tokenize=False, **options), encoded)

    def _ids(self, text: str, encoded: tuple[str, ...], special: bool) -> list[int]:
        if is_too_large(text):
            raise ValueError(f"it {TOO_LARGE}")
        tokenizer = self._tokenizer
        if not encoded:
            return tokenizer.encode(text, add_special_tokens=special, verbose=False)
        first = [token for token in tokenizer.encode("")[:1] if special and token == tokenizer.bos_token_id]
        return first + self._expanded(text, encoded)

    def _expand(self, text: str, encoded: tuple[str, ...]) -> list[int]:
        assert self.reader
        return self.reader.expand(text, encoded)


def _image_reader(model_folder: str) -> "ImageReader":
    from realsys.models.vision import ImageReader  # late, since it imports torch

    return ImageReader(model_folder)
