"""Rows for supervised training, in TRL's forms: their checks, their token ids, and which of those are trained."""

import heapq
import json
import os
from typing import NamedTuple

from realsys.chat.messages import Message, Tool, calls_of
from realsys.config import DataConfig
from realsys.data.checks import check_columns, check_roles, check_rows
from realsys.data.dataset import Dataset, PlacedRow
from realsys.data.prompts import Prompts
from realsys.data.rows import COLUMN_LIKENESS, BadRow, Row
from realsys.data.templates import Prompt, as_messages, checked_prompt, parts_of, text_of
from realsys.errors import suggestion
from realsys.limits import TOO_LARGE, is_too_large

_LONGEST = 16  # rows to keep for the memory plan, since the longest in bytes need not be the longest in tokens
_GROWTH = 4  # a template may write JSON with indentation or tags


class MaskedIds(NamedTuple):
    ids: list[int]
    loss_mask: list[int]  # its first entry is 0, since nothing predicts the first token
    images: list[str]


class _Parts(NamedTuple):
    prompt: Prompt  # all the messages, if the row has no completion
    completion: Prompt | None
    images: list[str]
    tools: list[Tool]

    @property
    def messages(self) -> list[Message]:
        reply = self.completion or []
        return as_messages(self.prompt) + (
            [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        )


class Demonstrations:
    """A row with a completion trains that. One with only messages trains them all, as in TRL."""

    def __init__(self, prompts: Prompts, settings: DataConfig, assistant_only: bool = False) -> None:
        self.prompts, self._settings, self._assistant_only = prompts, settings, assistant_only

    def encode(self, row: Row) -> list[MaskedIds]:
        """One sequence, unless only the assistant's turns are trained and the chat template rewrites earlier ones."""
        parts = self._parts(row)
        try:
            if (text := self._plain_prompt(parts)) is not None:
                return [self._from_text(text, str(parts.completion), parts.images)]
            return self._from_messages(parts, row.get("chat_template_kwargs") or {})
        except BadRow:
            raise
        except Exception as error:  # a template may raise any type
            raise BadRow(f"can't be encoded: {error}") from None

    def check(self, dataset: Dataset) -> list[str]:
        """Check every row of an `AsPrompts`. Returns the texts of the longest."""
        drops_role = self.prompts.template.traits.drops_role
        check_columns(dataset, self._settings, [], False, drops_role)
        kinds, longest = set(), [(0, "")] * _LONGEST  # a heap

        def check(index: int, row: Row) -> None:
            text = _text(parts := self._parts(row))
            if is_too_large(text):
                raise BadRow(f"{TOO_LARGE}; shorten or remove it")
            heapq.heappushpop(longest, (len(text.encode(errors="replace")), text))
            if (kind := _kind(parts)) not in kinds:  # a template refuses rows by their roles and calls
                check_roles(parts.messages, drops_role)
                self.encode(row)
                kinds.add(kind)

        check_rows(dataset, check)
        return [text for _, text in longest if text]

    def too_long(self, dataset: Dataset, limit: int) -> list[int]:
        """The rows that have more than `limit` tokens."""
        found, overheads = [], dict[tuple[object, ...], int]()

        def measure(index: int, row: Row) -> None:
            self.prompts.surveyed += 1
            parts = self._parts(row)
            # Avoid encoding most rows. A token is at least a byte, and a template adds the same to rows of one kind.
            kind, size = _kind(parts), len(_text(parts).encode(errors="replace"))
            has_json = parts.tools or any(map(calls_of, parts.messages))
            if not parts.images and overheads.get(kind, limit) + size * (_GROWTH if has_json else 1) <= limit:
                return
            tokens = max(len(each.ids) for each in self.encode(row))
            overheads[kind] = min(tokens, overheads.get(kind, tokens))
            if tokens > limit:
                found.append(index)

        check_rows(dataset, measure)
        return found

    def _parts(self, row: Row) -> _Parts:
        key, row = self._settings.completion_key, _as_prompt(row, self._settings)
        prompt, completion = self.prompts.prompt(row), row.get(key)
        assert prompt is not None
        if completion is not None:
            completion = json.dumps(completion) if isinstance(completion, int | float) else completion
            completion = checked_prompt(completion, key)
        if isinstance(completion, list):
            if any(part["type"] != "text" for message in completion for part in parts_of(message)):
                raise BadRow(f"has an image in {key!r}; give the whole conversation as 'messages'")
            completion = [message | {"content": text_of(message)} for message in completion]
        parts = _Parts(prompt, completion, self.prompts.images(row), self.prompts.tools(row))
        trained = parts.messages[len(as_messages(prompt)) if completion else 1 :]
        if not any(each["role"] == "assistant" and (text_of(each).strip() or calls_of(each)) for each in trained):
            if completion is None and (isinstance(prompt, str) or "messages" not in row):
                hint = "; it is null" if key in row else suggestion(key, row, COLUMN_LIKENESS)
                raise BadRow(f"has nothing to train: no {key!r} (data.completion_key){hint}")
            raise BadRow("has nothing to train: no reply of the assistant's")
        return parts

    def _plain_prompt(self, parts: _Parts) -> str | None:
        """The text that a text completion continues, where no chat template comes between the two."""
        template = self.prompts.template
        if not isinstance(parts.prompt, str) or not isinstance(parts.completion, str):
            return None
        if not (self._settings.chat and template.exists):
            return parts.prompt
        return template.render_row(as_messages(parts.prompt)).text if template.is_rendered(parts.prompt) else None

    def _from_text(self, prompt: str, completion: str, images: list[str]) -> MaskedIds:
        end = self.prompts.template.tokenizer.eos_token or ""
        templated = self._settings.chat and self.prompts.template.exists
        texts = prompt, prompt + completion.removesuffix(end) + end
        before, ids = (self.prompts.encode_rendered(text, images, templated) for text in texts)
        return _after(before, ids, images)

    def _from_messages(self, parts: _Parts, options: dict[str, object]) -> list[MaskedIds]:
        messages, first = parts.messages, len(as_messages(parts.prompt)) if parts.completion else 0
        spans = [(first, len(messages))]
        if self._assistant_only or (parts.images and not first):  # an image's tokens are no targets
            spans = [(at, at + 1) for at in range(max(1, first), len(messages)) if messages[at]["role"] == "assistant"]

        def encode(count: int, asks: bool) -> tuple[list[int], list[str]]:
            ending = {"add_generation_prompt": asks, "continue_final_message": False}
            text = self.prompts.template.render(messages[:count], parts.tools, options | ending).text
            images = parts.images[: sum(map(self._image_count, messages[:count]))]
            return self.prompts.encode_rendered(text, images), images

        sequences: list[MaskedIds] = []
        for start, end in spans:
            new = _after(encode(start, True)[0] if start else [], *encode(end, False))
            if sequences and new.ids[: (shared := len(sequences[-1].ids))] == sequences[-1].ids:
                new.loss_mask[:shared] = sequences.pop().loss_mask
            sequences.append(new)
        return sequences

    def _image_count(self, message: Message) -> int:
        """Without a processor's template, a mark in the text stands for each image."""
        marks = text_of(message).count(str(self.prompts.reader.processor.image_token)) if self.prompts.reader else 0
        return marks + sum(part["type"] != "text" for part in parts_of(message))


class AsPrompts(Dataset):
    """A view of a dataset, on which the checks of prompts cover whole conversations."""

    def __init__(self, dataset: Dataset, settings: DataConfig) -> None:
        vars(self).update(vars(dataset))
        self._settings = settings

    def read(self, index: int) -> PlacedRow:
        return _as_prompt(super().read(index), self._settings)


def _as_prompt(row: Row, settings: DataConfig) -> PlacedRow:
    """The row with its `messages` in the prompt's column, if it has no completion. Some datasets have both columns."""
    whole = row.get("messages") if settings.prompt_key == "prompt" else None
    is_whole = whole is not None and row.get(settings.completion_key) is None
    placed = PlacedRow(row | {"prompt": checked_prompt(whole, "messages")} if is_whole else row)
    placed.folder = getattr(row, "folder", os.curdir)
    return placed


def _after(before: list[int], ids: list[int], images: list[str]) -> MaskedIds:
    """Train `ids` from where they differ from `before`. A token may span the end of a prompt."""
    same = next((at for at, pair in enumerate(zip(before, ids, strict=False)) if pair[0] != pair[1]), len(before))
    if (start := max(1, same)) >= len(ids):
        raise BadRow("has nothing to train: its reply has no tokens")
    return MaskedIds(ids, [0] * start + [1] * (len(ids) - start), images)


def _text(parts: _Parts) -> str:
    """All that a template may write of the row."""
    others = [value for each in parts.messages for key, value in each.items() if key not in ("role", "content")]
    turns = "".join(f"<{each['role']}>\n{text_of(each)}\n" for each in parts.messages)
    return turns + "".join(f"{each}\n" for each in (*parts.tools, *others))


def _kind(parts: _Parts) -> tuple[object, ...]:
    turns = tuple((each["role"], len(calls_of(each))) for each in parts.messages)
    return type(parts.prompt), type(parts.completion), len(parts.tools), turns
