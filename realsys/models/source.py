"""Finding a model's files. This imports neither torch nor transformers, so that a wrong name is reported at once."""

import contextlib
import hashlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from realsys.errors import ConfigError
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


def find_model(name: str, weights: bool = True) -> str:
    """The folder of a model, downloaded if `name` is on the hub."""
    if Path(name).is_absolute():
        folder = Path(name)
        if not folder.is_dir():
            raise ConfigError(f"model: there is no folder {name}")
    else:
        folder = _download(name, _SMALL_FILES, quiet=True)
        _download(name, [_TEMPLATES, "config.json"], quiet=True, ignore=None)  # the hub warns if nothing matches
        quiet = bool(weight_files(folder)) or not sys.stderr.isatty()
        for pattern in _WEIGHTS if weights else ():
            if any(_download(name, [pattern], quiet).glob(pattern)):
                break
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise ConfigError(f"model: {name} is a LoRA adapter. Give a merged model, such as a run's final/")
        raise ConfigError(f"model: {name} has no config.json, so it is not a transformers model")
    if weights and not weight_files(folder):
        raise ConfigError(f"model: {name} has no weights ({' or '.join(_WEIGHTS)})")
    if weights and (missing := _missing_shards(folder)):
        raise ConfigError(f"model: {name} lacks {missing[0]}, which its index names. Download or copy it again")
    return str(folder)


def model_digest(folder: str) -> str:
    """Tells models apart without reading all of their weights: by the config, and a piece of each weights file."""
    digest = hashlib.sha256(Path(folder, "config.json").read_bytes())
    for path in weight_files(Path(folder)):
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


def _download(name: str, patterns: list[str], quiet: bool, ignore: str | None = "*/*") -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else contextlib.nullcontext():
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=ignore))
    except IncompleteSnapshotError as error:
        # The hub is out of reach, and the cache has what transformers fetched, which is less than the patterns match.
        return Path(error.snapshot_path)
    except Exception as error:  # the hub's errors, and those of its HTTP library, have no common base
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise ConfigError(f"model: {name!r} is not a folder, and the hub did not supply it ({reason})") from None
