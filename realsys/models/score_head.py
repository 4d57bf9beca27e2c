"""Models with a sequence-classification head, such as reward models. Telling one apart needs no transformers."""

import json
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError


def has_score_head(folder: str) -> bool:
    try:
        names = json.loads(Path(folder, "config.json").read_bytes()).get("architectures") or ()
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"{Path(folder, 'config.json')} can't be read: {error}") from None
    return any(str(name).endswith("ForSequenceClassification") for name in names)


def load_score_model(folder: str, dtype: Any = None, weights: bool = True) -> Any:
    """Without `weights`, the model is on the meta device."""
    import torch
    import transformers

    kind, options = transformers.AutoModelForSequenceClassification, {"dtype": dtype, "trust_remote_code": False}
    transformers.logging.disable_progress_bar()
    try:
        if not weights:
            with torch.device("meta"):
                return kind.from_config(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    except Exception as error:  # safetensors and the config classes raise types of their own
        raise ConfigError(f"{folder} can't be loaded with a score head: {' '.join(str(error).split()):.300}") from None
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ConfigError(f"the weights in {folder} lack {', '.join(missing[:3])}")
    return model.eval().requires_grad_(False)
