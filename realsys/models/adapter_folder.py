"""Makes a PEFT adapter's folder look like a model's, so that `model` may name one. This imports no torch.

The linked folder has the base model's files, the adapter's tokenizer if it has one, and a link to the adapter itself.
The name of that link says what loaders do with it.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from realsys.config.fingerprints import private_folder
from realsys.errors import ConfigError
from realsys.manifest import MANIFEST

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_MERGED, _TRAINED = "merged_adapter", "trained_adapter"
_BASE_NAME = ".base_name"
_VOCABULARY = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates")
_OTHER_SETTINGS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")


def read_adapter_config(adapter: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((adapter / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"model: {adapter / ADAPTER_CONFIG} can't be read: {error}") from None


def link_adapter(adapter: Path, base: Path, base_name: str, merge: bool) -> Path:
    """With `merge`, every loader adds the adapter to the base's weights. Otherwise it is left to the LoRA trainer."""
    links = {path.name: path for path in base.iterdir() if path.name != "trainer" and not path.name.startswith(".")}
    checkpoint = checkpoint_of(adapter)
    own = {name: checkpoint / name for name in (*_VOCABULARY, *_TOKENIZER_SETTINGS, *_TEMPLATES, *_OTHER_SETTINGS)}
    own = {name: path for name, path in own.items() if path.exists()}
    if own.keys() & _VOCABULARY:  # the files of two tokenizers must not be mixed
        links = {name: path for name, path in links.items() if name not in _VOCABULARY + _TOKENIZER_SETTINGS}
    if own.keys() & _TEMPLATES or _has_inline_template(checkpoint):
        links = {name: path for name, path in links.items() if name not in _TEMPLATES}
    links |= own | {_MERGED if merge else _TRAINED: adapter}
    key = hashlib.sha256(repr([base_name, sorted(links.items())]).encode()).hexdigest()[:16]
    try:
        if not (folder := private_folder() / "adapters" / key).exists():
            folder.parent.mkdir(exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            for name, path in links.items():
                (draft / name).symlink_to(path)
            (draft / _BASE_NAME).write_text(base_name, encoding="utf-8")
            with contextlib.suppress(OSError):  # another process was first
                os.rename(draft, folder)
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise ConfigError(f"model: no folder can be made for the adapter ({error}); set XDG_STATE_HOME") from None
    return folder


def checkpoint_of(adapter: Path) -> Path:
    """The folder with the adapter's tokenizer and checksums: its own, unless it lies beside a run's merged model."""
    return adapter.parent if adapter.name == "adapter" and (adapter.parent / MANIFEST).exists() else adapter


def merged_adapter(folder: str | Path) -> Path | None:
    """The adapter that is part of the weights in a linked folder."""
    return _target(Path(folder, _MERGED))


def trained_adapter(folder: str | Path) -> Path | None:
    """The adapter with which LoRA training of a linked folder starts."""
    return _target(Path(folder, _TRAINED))


def base_name(folder: str, model: str) -> str:
    """The name by which a saved adapter finds its base. `model` is the setting that gave `folder`."""
    return Path(folder, _BASE_NAME).read_text(encoding="utf-8") if trained_adapter(folder) else model


def _target(link: Path) -> Path | None:
    return link.readlink() if link.is_symlink() and link.with_name(_BASE_NAME).exists() else None


def _has_inline_template(adapter: Path) -> bool:
    """Older releases of transformers wrote the chat template into the tokenizer's config."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return "chat_template" in json.loads((adapter / "tokenizer_config.json").read_bytes())
    return False
