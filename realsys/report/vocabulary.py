"""A run's tokenizer and chat template, as the report uses them to turn ids back into text and roles."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from realsys.chat.template import ChatTemplate
from realsys.chat.traits import ANSWER, QUESTION
from realsys.errors import ConfigError
from realsys.models.source import find_model
from realsys.models.tokenizer import declared_end_tokens, load_tokenizer
from realsys.report.record import Record
from realsys.runs.folder.files import by_step

_BROKEN = "\ufffd"
_LATER = "zqlatermark"


class Vocabulary:
    """Raises ConfigError or OSError if neither the run's folder nor its base model has a tokenizer."""

    def __init__(self, record: Record) -> None:
        folder, self._tokenizer = _find_tokenizer(record)
        data, ends = record.config.data, declared_end_tokens(folder, self._tokenizer)
        if not self._tokenizer.chat_template:  # older vision models keep the template with the processor alone
            self._tokenizer.chat_template = _read_json(folder, "chat_template.json").get("chat_template")
        self.template = ChatTemplate(self._tokenizer, None, data.chat_template_kwargs, data.tool_format, ends)
        self.pieces: dict[int, str] = {}  # the text of each token that `piece` has been asked for
        self.decode_shared = functools.lru_cache(64)(lambda ids: self.decode(list(ids)))  # for a group's prompt
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        added, config = self._tokenizer.added_tokens_decoder, _read_json(folder, "config.json")
        image_id = config.get("image_token_id", config.get("image_token_index"))
        self._special = {token: added[token].content for token in {*self.template.special_ids, image_id} & added.keys()}
        self.image_token: str = self._special.get(image_id, "")
        self._roles = self._find_headers()
        self._headers = re.compile("|".join(map(self._header_pattern, sorted(self._roles, key=len)[::-1])) or "(?!)")

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        if token not in self.pieces:
            self.pieces[token] = self._within([token])
        return self.pieces[token]

    def joined(self, ids: list[int]) -> dict[int, str]:
        """The text of tokens that are parts of one character, by position. The last part gets the whole character."""
        texts, parts = dict[int, str](), list[int]()
        for place, token in enumerate(ids):
            if _BROKEN not in self.piece(token):
                parts = []
            elif not (text := self._within([ids[each] for each in (*parts, place)])).endswith(_BROKEN):
                texts |= dict.fromkeys(parts, "") | {place: text}
                parts = []
            else:
                parts = [*parts[-7:], place]  # bytes that never become text must not make this quadratic
        return texts

    def special_pattern(self, ids: list[int]) -> re.Pattern[str]:
        """A pattern whose one group matches each run of the special tokens among `ids`."""
        texts = sorted((self._special[token] for token in self._special.keys() & ids), key=len, reverse=True)
        one = "|".join(map(re.escape, texts)) or "(?!)"
        return re.compile(rf"((?:{one})(?:\s{{0,2}}(?:{one}))*)")

    def split_at_roles(self, text: str) -> Iterator[tuple[str, str, str]]:
        """Each message's role, header and body. The first is whatever precedes all headers, and has no role."""
        role, header, start = "", "", 0
        for found in self._headers.finditer(text):
            yield role, header, text[start : found.start()]
            role, header, start = self._roles[found[0].strip()], found[0], found.end()
        yield role, header, text[start:]

    def _within(self, ids: list[int]) -> str:
        """Decode `ids` as if they followed other text, since a decoder may drop a leading space."""
        return self.decode(self._anchor + ids)[self._anchor_length :]

    def _find_headers(self) -> dict[str, str]:
        """The text with which the template opens each role's message, found by rendering marks."""
        question, headers = {"role": "user", "content": QUESTION}, dict[str, str]()
        with contextlib.suppress(ConfigError):  # there is no template, or it refuses one of the roles
            messages = [question, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": _LATER}]
            between = re.split(f"{QUESTION}|{ANSWER}|{_LATER}", self.template.render(messages).text)[1:]
            for role, text in zip(("assistant", "user", "assistant"), between, strict=False):
                headers.setdefault(self._header(text), role)
            text = self.template.render([{"role": "system", "content": ANSWER}, question]).text
            if ANSWER in text:
                headers.setdefault(self._header(text.partition(ANSWER)[0]), "system")
        return {header: role for header, role in headers.items() if header}

    def _header(self, text: str) -> str:
        """What lies between two messages, without the end of the first, and without a default text of the second."""
        end = self.template.traits.answer_end
        if end.token and not end.opens_next:
            text = text.split(end.token, 1)[-1]
        line = text.removeprefix(self._tokenizer.bos_token or "").strip().partition("\n")[0].strip()
        last = max((line.rindex(each) + len(each) for each in self._special.values() if each in line), default=0)
        return line[:last] if last and len(line[last:].split()) > 1 else line

    def _header_pattern(self, header: str) -> str:
        """A header of plain words could be a part of a message, so it counts only at a turn's boundary."""
        if any(each in header for each in self._special.values()):
            return re.escape(header)
        marks = filter(None, [self.template.traits.answer_end.token, self._tokenizer.bos_token])
        after = "".join(f"|(?<={re.escape(mark)})" for mark in marks)
        return rf"(?:\A{after})\s*{re.escape(header)}|{re.escape(header)}(?=\s*\Z)"


def _find_tokenizer(record: Record) -> tuple[str, Any]:
    own = [record.folder / "final", *by_step(record.folder / "checkpoints").values()]
    for path in own:
        if (path / "config.json").exists():
            with contextlib.suppress(ConfigError, OSError):
                return (folder := find_model(str(path.resolve()), weights=False)), load_tokenizer(folder)
    return (folder := find_model(record.config.model, weights=False)), load_tokenizer(folder)


def _read_json(folder: str, name: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(found := json.loads(Path(folder, name).read_bytes()), dict):
            return found
    return {}
