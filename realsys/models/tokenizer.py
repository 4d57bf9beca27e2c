"""A model's tokenizer, for processes that may have no use for torch."""

import os
import sys
from typing import Any

from realsys.errors import ConfigError
from realsys.models.source import has_vision


def load_tokenizer(folder: str) -> Any:
    # transformers imports torch wherever it finds it, which triples the start-up of a worker that only tokenizes.
    # A model that reads images has a processor, which needs it.
    hide_torch = not {"torch", "transformers"} & sys.modules.keys() and not has_vision(folder)
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: the tokenizer in {folder} can't be loaded: {error}") from None
    finally:
        if hide_torch:
            del sys.modules["torch"]
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise ConfigError(f"model: {folder} has no tokenizer files")
    return tokenizer
