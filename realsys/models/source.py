"""Finding a model's files. This imports neither torch nor transformers, so that a wrong name is reported at once."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError, hub_failure
from realsys.models.adapter_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    link_adapter,
    merged_adapter,
    read_adapter_config,
    trained_adapter,
)
from realsys.models.decoder import is_multimodal

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_TEMPLATES = "additional_chat_templates/*.jinja"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SAMPLE_BYTES = 1 << 20
# Their chat templates take only lists of parts, so even prompts without images need the processor.
_PARTS_ONLY_TYPES = ("idefics3", "llava", "smolvlm")
_QWEN_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
# In other models an image may change more than models/image_inputs.py carries over.
_VLM_TYPES = ("gemma3", "gemma4", *_PARTS_ONLY_TYPES, *_QWEN_TYPES)


def find_model(name: str, weights: bool = True, lora: bool = False) -> str:
    """The folder of a model, downloaded if `name` is on the hub.

    An adapter gives a linked folder, which loads with the adapter merged in, unless `lora` will go on training that.
    """
    folder = _find_folder(name, weights)
    if not _is_adapter(folder):
        return str(_checked(folder, name, weights))
    if not Path(name).is_absolute():
        _download(name, [ADAPTER_WEIGHTS], quiet=not sys.stderr.isatty())
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise ConfigError(f"model: the adapter {name} has no {ADAPTER_WEIGHTS}")
    config = read_adapter_config(folder)
    if not (base_name := str(config.get("base_model_name_or_path") or "")):
        raise ConfigError(f"model: the adapter {name} names no base_model_name_or_path in its {ADAPTER_CONFIG}")
    base_name = os.path.abspath(base_name) if os.path.isdir(base_name) else base_name  # as peft reads it
    try:
        base = _find_folder(base_name, weights, config.get("revision"))
        _checked(base, base_name, weights)
    except ConfigError as error:
        raise ConfigError(f"{error}. It is the base model that {folder / ADAPTER_CONFIG} names") from None
    return str(link_adapter(folder, base, base_name, merge=not lora))


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not ((folder / "config.json").is_file() and weight_files(folder))


def _find_folder(name: str, weights: bool, revision: str | None = None) -> Path:
    if Path(name).is_absolute():
        folder = Path(name)
        if not folder.is_dir():
            raise ConfigError(f"model: there is no folder {name}")
    else:
        download = functools.partial(_download, name, revision=revision)
        folder = download(_SMALL_FILES, quiet=True)
        # The hub warns if nothing matches.
        download([_TEMPLATES, "config.json", ADAPTER_CONFIG], quiet=True, ignore=None)
        quiet = bool(weight_files(folder)) or not sys.stderr.isatty()
        for pattern in _WEIGHTS if weights and (folder / "config.json").is_file() else ():
            if any(download([pattern], quiet).glob(pattern)):
                break
    return folder


def _checked(folder: Path, name: str, weights: bool) -> Path:
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model: {name} has no config.json, so it is not a transformers model")
    if weights and not weight_files(folder):
        raise ConfigError(f"model: {name} has no weights ({' or '.join(_WEIGHTS)})")
    if weights and (missing := _missing_shards(folder)):
        raise ConfigError(f"model: {name} lacks {missing[0]}, which its index names. Download or copy it again")
    return folder


def model_digest(folder: str) -> str:
    """Tells models apart without reading all of their weights: by the config, and a piece of each weights file."""
    digest = hashlib.sha256(Path(folder, "config.json").read_bytes())
    paths = weight_files(Path(folder))
    if adapter := trained_adapter(folder) or merged_adapter(folder):
        paths.append(adapter / ADAPTER_WEIGHTS)
    for path in paths:
        with open(path, "rb") as file:
            file.seek(path.stat().st_size // 2)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def is_vlm(model: Any) -> bool:
    """Whether a model can be given images. `model` is its folder, or the loaded model."""
    if isinstance(model, str | Path):
        return why_no_images(model) is None
    return is_multimodal(model) and is_vlm(model.name_or_path)


def why_no_images(folder: str | Path) -> str | None:
    """Why the model in `folder` can't be given images, as the end of a sentence. None if it can."""
    path = Path(folder, "config.json")
    config = json.loads(path.read_bytes()) if folder and path.is_file() else None
    config = config if isinstance(config, dict) else {}
    if (kind := config.get("model_type")) not in _PARTS_ONLY_TYPES and not config.get("vision_config"):
        return "the model reads none"
    if kind not in _VLM_TYPES:
        return f"{kind} models train only on text; images work with {', '.join(_VLM_TYPES)}"
    if kind not in _PARTS_ONLY_TYPES and not importlib.util.find_spec("PIL"):
        return "reading it needs realsys's [vision] extra"
    if any(name.endswith("ForCausalLM") for name in config.get("architectures") or ()):
        return "the model was saved without its vision tower"
    if not any(Path(folder, name).is_file() for name in _PROCESSOR_FILES):
        return f"the model's folder has no processor; copy its {' or '.join(_PROCESSOR_FILES)} there"
    return None


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _WEIGHTS for path in folder.glob(pattern))


def _missing_shards(folder: Path) -> list[str]:
    """Checks the format that transformers would load: it prefers one file to shards, and safetensors to pickles."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            break
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # loading reports those
            shards = set(json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"].values())
            if any((folder / shard).is_file() for shard in shards):
                return sorted(shard for shard in shards if not (folder / shard).is_file())
    return []


def _download(
    name: str, patterns: list[str], quiet: bool, ignore: str | None = "*/*", revision: str | None = None
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else contextlib.nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignore))
    except IncompleteSnapshotError as error:
        # The hub is out of reach, and the cache has what transformers fetched, which is less than the patterns match.
        return Path(error.snapshot_path)
    except Exception as error:  # the hub's errors, and those of its HTTP library, have no common base
        raise ConfigError(f"model: {name!r} is not a folder, and {hub_failure(error)}") from None


def key_heads(folder: str) -> int:
    """How many key and value heads the decoder has. A server's tensor parallelism must divide that."""
    config = json.loads(Path(folder, "config.json").read_bytes())
    config = config.get("text_config", config)
    return config.get("num_key_value_heads") or config.get("num_attention_heads", 0)
