"""A model's sizes, without loading it.

They come from config.json and the headers of the safetensors files, which takes neither torch nor transformers. Where
those don't suffice, the model is built on torch's meta device, on which weights take no memory.
"""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from realsys.config.training import LoraConfig
from realsys.errors import ConfigError

_MAX_HEADER_BYTES = 100 << 20  # the format's own limit
_ALIASES = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "vocabulary": ("vocab_size",),
    "context": ("max_position_embeddings", "n_positions"),
}
_TOWERS = "visual|vision_model|(vision|audio)_tower|embed_(vision|audio)|connector|multi_modal_projector"
_VISION = re.compile(rf"(^|\.)({_TOWERS})\.")
_NOT_LINEAR = re.compile(r"embed|lm_head|\bw[tp]e\.|\.experts\.|\.(gate|router)\.")

TensorShapes = dict[str, list[int]]  # each parameter's shape


class Shape(NamedTuple):
    parameters: int
    vision: int  # parameters in the vision tower and its projector
    embeddings: int  # parameters in the input embeddings and the output head
    linears: dict[str, list[int]]  # the [outputs, inputs] of each layer that LoRA can adapt, by name
    layers: int
    hidden: int
    feed_forward: int  # the width that one token passes through
    queries: int  # query heads times head size
    kv: int  # key heads times head size
    normalizes_heads: bool  # whether queries and keys have norms of their own
    has_swiglu: bool  # with three linear layers
    vocabulary: int
    context: int

    def adapted(self, lora: LoraConfig, freeze_vision: bool) -> dict[str, list[int]]:
        """Those of `linears` that get an adapter."""
        ends = tuple("" if end == "all-linear" else f".{end}" for end in lora.target_modules)
        chosen = (name for name in self.linears if f".{name}".endswith(ends))
        return {name: self.linears[name] for name in chosen if not (freeze_vision and _VISION.search(name))}


def outline(folder: str) -> Shape:
    return _from_files(Path(folder)) or outline_of(meta_model(folder))


def meta_model(folder: str) -> Any:
    import torch
    import transformers

    from realsys.models.loading import model_class

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            return model_class(config).from_config(config, trust_remote_code=False)
    except Exception as error:  # the config classes raise types of their own
        raise ConfigError(f"model: {folder} can't be loaded as a causal language model: {error}") from None


def outline_of(model: Any) -> Shape:
    from realsys.models.loading import context_length

    text = model.config.get_text_config()
    settings = text.to_dict() | {names[0]: getattr(text, names[0], None) or 1 for names in _ALIASES.values()}
    settings["max_position_embeddings"] = context_length(model)
    return _shape(settings, {name: list(each.shape) for name, each in model.named_parameters()})


def _from_files(folder: Path) -> Shape | None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        text = config.get("text_config") or config
        tensors = {name: shape for path in folder.glob("model*.safetensors") for name, shape in _header(path).items()}
        # transformers does not load the layers for multi-token prediction.
        tensors = {name: shape for name, shape in tensors.items() if not name.startswith("mtp.")}
        if config.get("tie_word_embeddings", text.get("tie_word_embeddings")):  # some files store the head anyway
            tensors = {name: shape for name, shape in tensors.items() if not name.endswith("lm_head.weight")}
        shape = _shape(text, tensors)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # transformers will name what is wrong
        return None
    # The files may be missing, or not match the config. Quantised tensors change shape as they load.
    return shape if shape.embeddings and "quantization_config" not in config else None


def _header(path: Path) -> TensorShapes:
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
    return {name: entry["shape"] for name, entry in entries.items() if name != "__metadata__"}


def _shape(settings: dict[str, Any], tensors: TensorShapes) -> Shape:
    """Raises LookupError if `settings` leaves a size to transformers' defaults."""
    given = {size: settings[name] for size, names in _ALIASES.items() for name in names if settings.get(name)}
    sizes = {size: given[size] for size in _ALIASES}
    heads = sizes.pop("heads")
    head_size = settings.get("head_dim") or sizes["hidden"] // heads
    width = settings.get("moe_intermediate_size") or settings.get("intermediate_size") or 4 * sizes["hidden"]
    table = [sizes["vocabulary"], sizes["hidden"]]
    is_moe = bool(settings.get("num_experts_per_tok"))
    matrices = {name: shape for name, shape in tensors.items() if len(shape) == 2 and not _NOT_LINEAR.search(name)}
    return Shape(
        parameters=sum(map(math.prod, tensors.values())),
        vision=sum(math.prod(shape) for name, shape in tensors.items() if _VISION.search(name)),
        embeddings=math.prod(table) * list(tensors.values()).count(table),
        linears={name.removesuffix(".weight"): shape for name, shape in matrices.items()},
        feed_forward=(settings.get("num_experts_per_tok") or 1) * width,
        queries=heads * head_size,
        kv=(settings.get("num_key_value_heads") or heads) * head_size,
        normalizes_heads=any(".q_norm." in name for name in tensors),
        has_swiglu=settings.get("hidden_act") == "silu"
        and any(".gate_proj." in name for name in matrices)
        and not is_moe,
        **sizes,
    )
