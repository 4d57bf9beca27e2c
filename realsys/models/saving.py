"""Saves a model as its original was saved: the same architecture, tensor names and files, with the trained values.

`save_pretrained` would keep only what transformers loaded. That loses multi-token prediction heads, which vLLM and
SGLang use, and it rewrites configs and tokenizers in forms that older releases misread.
"""

import functools
import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from realsys.models.saved_weights import SavedWeights, rows_of

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
# Weights in any format. A copy would hold the untrained values, and some loaders would prefer it to ours.
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack"}
_WEIGHT_SUFFIXES |= {".ot", ".tflite", ".mlmodel", ".npz", ".nemo"}
_NOT_COPIED = {CONFIG, "adapter_config.json", "hf_quant_config.json"}  # by the last, vLLM and SGLang would expect FP8


def save_model(model: Any, source: Path, folder: Path, untie: bool = False) -> None:
    """Write the weights and config.json of a model that is not sharded. `source` is the original's folder.

    With `untie`, a tied output head is stored as a tensor of its own, and the config says so.
    """
    SavedWeights(model, source, untie=untie).write(folder, functools.partial(rows_of, model.state_dict()))
    save_config(source, folder, model.dtype, untie)


def save_config(source: Path, folder: Path, dtype: torch.dtype, untie: bool = False) -> None:
    config = json.loads((source / CONFIG).read_bytes())
    config.setdefault("dtype", None)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.pop("quantization_config", None)  # the tensors were dequantised as they loaded
        section |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in section}
    if untie:
        for section in (config, config.get("text_config", {})):
            section["tie_word_embeddings"] = False
    _write_json(folder / CONFIG, config)


def copy_files(source: Path, folder: Path, end_ids: Collection[int] = ()) -> None:
    """Copy all but the weights and config.json: the tokenizer, the processor, templates, code and the licence.

    The generation config gains any of `end_ids` that it lacks, so that `generate` stops where training did.
    """
    for path in (*source.iterdir(), *source.glob("additional_chat_templates/*")):
        is_weights = path.suffix in _WEIGHT_SUFFIXES or path.name.endswith(".index.json")
        if path.is_file() and not is_weights and path.name not in _NOT_COPIED and not path.name.startswith("."):
            (target := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    if (source / GENERATION_CONFIG).exists():
        settings = json.loads((source / GENERATION_CONFIG).read_bytes())
    else:  # transformers then takes these from the model's config
        config = json.loads((source / CONFIG).read_bytes())
        config = config.get("text_config", {}) | {key: value for key, value in config.items() if value is not None}
        settings = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    declared = settings.get("eos_token_id")
    declared = [declared] if isinstance(declared, int) else declared or []
    if lacking := sorted(set(end_ids) - set(declared)):
        _write_json(folder / GENERATION_CONFIG, settings | {"eos_token_id": declared + lacking})


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
