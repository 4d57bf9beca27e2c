"""Finding the rows that can't be used, before a run starts."""

import difflib
import functools
import heapq
import re
from collections.abc import Callable

from realsys.chat.messages import Message
from realsys.config import DataConfig
from realsys.data import images
from realsys.data.csv_rows import CsvRows
from realsys.data.dataset import Dataset, PlacedRow
from realsys.data.rows import COLUMN_LIKENESS, BadRow, Row, lookup
from realsys.data.templates import as_messages, parts_of, row_tools, template_columns, templated_prompt
from realsys.errors import ConfigError, suggestion
from realsys.limits import TOO_LARGE, is_too_large
from realsys.models.source import why_no_images

Needs = list[tuple[str, list[str]]]  # each reward, and columns of which a row must have at least one

_NAMED = 5  # bad rows listed in an error
_LONGEST = 16  # prompts to keep, since the longest in bytes need not be the longest in tokens
_COLUMN_HINTS = {
    "completion": "; a reward gets the model's answers as 'completions', a list",
    "models": "; a reward gets 'models' only if the config has `models`",
    **dict.fromkeys(["data_sources", "solution_strs"], "; of verl's forms, only the one that scores one answer is run"),
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def check_rows(dataset: Dataset, check: Callable[[int, PlacedRow], object]) -> None:
    """Raises with the number of rows for which `check` raises BadRow, and lists the first few."""
    faults, count = [], 0
    for index in range(len(dataset)):
        try:
            check(index, dataset.read(index))
        except BadRow as fault:
            if (count := count + 1) <= _NAMED:
                faults.append(f"{dataset.where(index)} {fault}")
    if count:
        rest = [f"and {count - _NAMED} more"] if count > _NAMED else []
        raise ConfigError("\n  ".join([f"{count} of the {len(dataset)} rows can't be used:", *faults, *rest]))


def check_columns(
    dataset: Dataset,
    settings: DataConfig,
    needs: Needs,
    own_workflows: bool,
    drops_role: Callable[[str], bool] = lambda role: False,
) -> list[str]:
    """Check each row's prompt and columns. Returns the texts of the longest prompts.

    A workflow may need no prompt, and may score rows itself. So with `own_workflows`, a column that a reward needs
    only has to be in some row.
    `drops_role` says whether the model's chat template leaves out or refuses the messages of a role.
    """
    if settings.template and not template_columns(settings.template):
        raise ConfigError("data.template has no {column} in it, so that every prompt would be the same")
    unmet = [*needs, *([("data.image_key", [settings.image_key])] if settings.image_key else [])]
    tabular = isinstance(dataset.source, CsvRows)
    drops_role = functools.lru_cache(1024)(drops_role)
    longest = [(0, "")] * _LONGEST  # a heap

    def check(index: int, row: Row) -> None:
        unmet[:] = [need for need in unmet if not _has(row, need[1])]
        if (prompt := templated_prompt(row, settings)) is None and not own_workflows:
            raise BadRow(missing_column(row, "data.prompt_key", [settings.prompt_key]))
        check_roles(messages := as_messages(prompt or []), drops_role)
        text = "".join(f"<{each['role']}>\n{part.get('text', '')}\n" for each in messages for part in parts_of(each))
        text += "".join(f"{tool}\n" for tool in row_tools(row, settings))
        if is_too_large(text):
            raise BadRow(f"has a prompt that {TOO_LARGE}; shorten or remove it")
        heapq.heappushpop(longest, (len(text.encode(errors="replace")), text))
        if tabular and _MESSAGES_AS_TEXT.match(row.get(settings.prompt_key) or row.get("messages", "")):
            raise BadRow("has chat messages in a cell, which can only hold text; save them as JSON Lines or Parquet")
        for needed_by, columns in [] if own_workflows else needs:
            if not _has(row, columns):
                raise BadRow(missing_column(row, needed_by, columns))

    check_rows(dataset, check)
    if unmet:
        raise ConfigError(f"{dataset.where(0)}, like every row, {missing_column(dataset[0], *unmet[0])}")
    return [text for _, text in longest if text]


def check_images(dataset: Dataset, settings: DataConfig, model_folder: str) -> bool:
    """Returns whether any row has an image."""
    obstacle, found = why_no_images(model_folder), False

    def check(index: int, row: PlacedRow) -> None:
        nonlocal found
        if (prompt := templated_prompt(row, settings)) is None:  # the row's workflow handles its images
            return
        messages, given = as_messages(prompt), images.column_images(row, settings.image_key)
        if not obstacle:
            images.check_prompt(pictures := images.place_images(messages, row, settings.image_key, row.folder)[1])
            found |= bool(pictures)
        elif (given and settings.image_key) or any(p["type"] != "text" for each in messages for p in parts_of(each)):
            raise BadRow(f"has an image, and {obstacle}")
        elif any(map(images.looks_like_image, given)):
            raise BadRow(f"has an image, and {obstacle}; if only rewards need it, set data.image_key: false")

    check_rows(dataset, check)
    return found


def check_roles(messages: list[Message], drops_role: Callable[[str], bool]) -> None:
    for message in messages:
        if message["role"] not in _ROLES and (fault := _role_fault(message["role"], drops_role)):
            raise BadRow(fault)


def _role_fault(role: str, drops_role: Callable[[str], bool]) -> str | None:
    """Some models have roles of their own, such as `ipython`. A misspelt standard role is never one of those."""
    plain = role.strip().casefold()
    if meant := difflib.get_close_matches(_SHAREGPT_ROLES.get(plain, plain), _ROLES, 1, cutoff=0.75):
        return f"has the role {role!r:.40}, which the model does not know; write {meant[0]!r}"
    if not plain or drops_role(role):
        return f"has the role {role!r:.40}, which the chat template does not show; use one of {', '.join(_ROLES)}"
    return None


def _has(row: Row, columns: list[str]) -> bool:
    return any(column in row or lookup(row, column) is not None for column in columns)


def missing_column(row: Row, needed_by: str, columns: list[str]) -> str:
    recased = [name for name in row if name.casefold() in map(str.casefold, columns)]
    hint = f"; did you mean {recased[0]!r}?" if recased else suggestion(columns[0], row, COLUMN_LIKENESS)
    hint = _COLUMN_HINTS.get(columns[0], hint)
    return f"has no {' or '.join(map(repr, columns))} for {needed_by}{'; it is null' if columns[0] in row else hint}"
