"""A model's tokenizer, for processes that may have no use for torch."""

import contextlib
import os
import sys
from typing import Any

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
        if kind:
            tokenizer = kind.from_pretrained(folder)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: the tokenizer in {folder} can't be loaded: {error}") from None
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise ConfigError(f"model: {folder} has no tokenizer files")
    if scratch:
        with contextlib.suppress(OSError):  # the link exists already, or the folder is on another host
            os.symlink(type(tokenizer).__name__, link)
    return tokenizer
