"""A model's tokenizer and end tokens, for processes that may have no use for torch."""

import contextlib
import copy
import json
import os
import sys
from pathlib import Path
from typing import Any

from realsys.chat.template import ChatTemplate
from realsys.errors import ConfigError

_CLASS_LINK = "tokenizer_class"  # a symlink whose target is the class's name, since a link is created atomically


def load_tokenizer(folder: str, scratch: str = "") -> Any:
    """What `AutoTokenizer` gives. `scratch` is a folder that the processes of one run share.

    AutoTokenizer only chooses a class, but it imports torch: 1.4 s and 190 MB for a worker that only tokenizes.
    So the server, which starts first, notes the class in `scratch`, and such a worker loads that class itself.
    """
    import transformers

    link, kind = os.path.join(scratch, _CLASS_LINK), None
    if scratch and "torch" not in sys.modules and os.path.islink(link):
        kind = getattr(transformers, os.readlink(link), None)
    try:
        if (tekken := Path(folder, "tekken.json")).exists() and not Path(folder, "tokenizer_config.json").exists():
            from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

            tokenizer = convert_tekken_tokenizer(str(tekken))  # unlike AutoTokenizer, with its template and BOS
        elif kind:
            tokenizer = kind.from_pretrained(folder)
        else:
            # Where mistral_common is installed, a tekken.json would select a backend that ignores the chat template.
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, mistral_format=False
            )
    except (OSError, ValueError, ImportError) as error:
        raise ConfigError(f"model: the tokenizer in {folder} can't be loaded: {error}") from None
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise ConfigError(f"model: {folder} has no tokenizer files")
    if scratch:
        with contextlib.suppress(OSError):  # the link exists already, or the folder is on another host
            os.symlink(type(tokenizer).__name__, link)
    return tokenizer


def end_tokens(folder: str, tokenizer: Any = None, generation_config: Any = None) -> frozenset[int]:
    """The ids that end an answer: those in the folder's generation config, config, tokenizer and chat template.

    Pass the `generation_config` of a loaded model too, since an adapter's folder has no config.
    """
    tokenizer = load_tokenizer(folder) if tokenizer is None else tokenizer
    if not tokenizer.chat_template and (source := _read(folder, "chat_template.json").get("chat_template")):
        tokenizer = copy.copy(tokenizer)  # older vision models keep the template with the processor alone
        tokenizer.chat_template = source
    declared = declared_end_tokens(folder, tokenizer) | _ids(getattr(generation_config, "eos_token_id", None))
    return ChatTemplate(tokenizer, declared_ends=declared).end_ids


def declared_end_tokens(folder: str, tokenizer: Any) -> set[int]:
    """The end ids in the folder's two configs."""
    declared = _ids(_read(folder, "generation_config.json").get("eos_token_id"))
    config = _read(folder, "config.json")
    in_config = _ids(config.get("eos_token_id")) | _ids((config.get("text_config") or {}).get("eos_token_id"))
    # A config may still have its class's default id, which is an ordinary word to this tokenizer.
    return declared | (in_config & tokenizer.added_tokens_decoder.keys() if declared else in_config)


def _ids(value: Any) -> set[int]:
    return {token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int) and token >= 0}


def _read(folder: str, name: str) -> dict[str, Any]:
    path = Path(folder, name)
    try:
        return json.loads(path.read_bytes()) if folder and path.is_file() else {}
    except ValueError as error:
        raise ConfigError(f"model: {path} is not JSON: {error}") from None
