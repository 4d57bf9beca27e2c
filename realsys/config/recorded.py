"""A config as it is written down, without its secrets: in the run folder, a dry run, the report and trackers."""

import itertools
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import yaml

from realsys.config import RunConfig
from realsys.config.fingerprints import PLACEHOLDER, private_folder
from realsys.config.redaction import NOTES, REFERENCE, map_text, redact
from realsys.errors import ConfigError

NOT_SET = "(not set)"
_USERS_KEY = re.compile(r"(^|\.)(env|args|config)\.|^(data\.(train|eval)|models)\.")


def shown_settings(run: RunConfig) -> dict[str, Any]:
    references = run._origin.references
    return redact(map_text(run.plain(), lambda path, text: references.get(path, text)))


def config_text(run: RunConfig, replacing: Path | None = None) -> str:
    """YAML that `load_config` reads back. `replacing` is the file that this text is about to overwrite."""
    origin = run._origin
    if replacing and replacing.exists():
        origin.files = [_private_copy(file) if Path(file) == replacing.resolve() else file for file in origin.files]
    return yaml.safe_dump(shown_settings(run) | origin_notes(run), sort_keys=False, allow_unicode=True)


def origin_notes(run: RunConfig) -> dict[str, Any]:
    """The key with which settings say where their hidden values can be found, if they have any."""
    origin = run._origin
    notes = {key: value for key, value in (("files", origin.files), ("variables", origin.variables)) if value}
    return {NOTES: notes} if notes else {}


def _private_copy(file: str) -> str:
    """Back up a config that is about to be redacted in place, since it may hold the only copy of its secrets."""
    try:
        descriptor, copy = tempfile.mkstemp(".yaml", "config-", private_folder())
        with os.fdopen(descriptor, "wb") as out:
            out.write(Path(file).read_bytes())
    except OSError as error:
        raise ConfigError(
            f"{file} is about to be rewritten without its secrets, and no private copy can be kept ({error}). "
            "Copy it out of the run folder, and train from the copy"
        ) from None
    return copy


def comparable(settings: dict[str, Any], variables: dict[str, str]) -> dict[str, str]:
    """Redacted settings by dotted key, in which a reference to a variable shows its value's placeholder too."""

    def with_values(path: object, text: str) -> str:
        return REFERENCE.sub(lambda found: f"{found[0]} {variables.get(found[1], '')}".strip(), text)

    return _flatten(map_text(redact(settings), with_values))


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = json.dumps(value, sort_keys=True)
    return flat


def comparable_run(run: RunConfig) -> dict[str, str]:
    return comparable(shown_settings(run), run._origin.variables)


def comparable_file(written: dict[str, Any]) -> dict[str, str]:
    """`comparable` for a folder's `config.yaml`.

    The first release wrote secrets in clear, so those are redacted here.
    """
    settings = {key: value for key, value in written.items() if key != NOTES}
    return comparable(settings, written.get(NOTES, {}).get("variables", {}))


def describe_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """One line for each changed key.

    A key on only one side counts where users choose the keys, and in a section that was turned on or off. Elsewhere a
    release added it.
    """
    changes, keys_of_both = [], new | old
    for key in keys_of_both:
        before, after = old.get(key, NOT_SET), new.get(key, NOT_SET)
        sections = itertools.accumulate(key.split(".")[:-1], "{}.{}".format)
        is_switched = any(section in keys_of_both for section in sections)  # the other side has null or a path there
        if before == after or not (_USERS_KEY.search(key) or is_switched or (key in old and key in new)):
            continue
        keys = {found["key"] for found in PLACEHOLDER.finditer(before + after)}
        if len(keys) > 1 and PLACEHOLDER.sub("", before) == PLACEHOLDER.sub("", after):
            changes.append(f"{key}: perhaps its hidden value, which was recorded under another user or home folder")
        else:
            changes.append(f"{key}: {before} -> {after}")
    return changes
