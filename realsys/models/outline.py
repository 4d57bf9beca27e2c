"""A model's sizes, without loading it.

They come from config.json and the headers of the safetensors files, which takes neither torch nor transformers. Where
those don't suffice, the model is built on torch's meta device, on which weights take no memory.
"""

import collections
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from realsys.config.training import LoraConfig
from realsys.models.context import ContextRange, context_range
from realsys.models.lora_targets import rank_multiple, selected

_MAX_HEADER_BYTES = 100 << 20  # the format's own limit
_ALIASES = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "vocabulary": ("vocab_size",),
}
_TOWERS = "visual|vision_model|(vision|audio)_tower|embed_(vision|audio)|connector|multi_modal_projector"
_VISION = re.compile(rf"(^|\.)({_TOWERS})\.")
_NOT_LINEAR = re.compile(r"embed|lm_head|\bw[tp]e\.|\.experts\.|\.(gate|router)\.")
_KV_PROJECTION = re.compile(r"\.(?P<layer>\d+)\.\w+\.(?P<part>k_proj|v_proj|kv_a_proj_with_mqa)\.weight$")
_CONVOLUTION = re.compile(r"^(?P<mixer>.*\.\d+\.\w+)\.(\w_)?conv(1d)?\.weight$")
_KEY_SIZES = ("linear_key_head_dim", "linear_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
_ADDS_ONE = re.compile(r"gemma[23]?(_text)?$|qwen3_(5|next)")  # the model types whose norms multiply by 1 + weight
_WITHOUT_CACHE = ("linear_attention", "mamba", "conv")

TensorShapes = dict[str, list[int]]  # each parameter's shape


class Mixers(NamedTuple):
    """A hybrid's recurrent layers, which are all alike."""

    layers: int = 0
    channels: int = 0  # of a layer's convolution
    width: int = 1  # the tokens that the convolution covers
    heads: int = 0  # of a layer's scan, or 0 if it has none
    key_size: int = 0
    values: int = 0  # heads times value size
    delta_rule: bool = False

    @property
    def state_bytes(self) -> int:
        """What one sequence carries through all layers, in float32."""
        return 4 * self.layers * ((self.width - 1) * self.channels + self.key_size * self.values)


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
    context_limit: int | None  # the most that `max_context` may ask for
    cached: int  # the numbers in the KV cache for one token
    latent_queries: int  # with latent attention, the query heads times the cached numbers of one layer; or else 0
    caps_logits: bool
    experts: TensorShapes = {}  # the experts' and routers' parameters that LoRA can adapt
    norms_save: int = 0  # the numbers that a layer's norms save for each token, beyond those of a Llama's
    routed: int = 0  # the hidden size times the number of experts that a token passes through
    routing_bytes: int = 0  # of the experts that one token chose, which the server keeps beside its keys and values
    mixers: Mixers = Mixers()

    def with_context(self, max_context: int | None, key: str = "server.max_context") -> "Shape":
        """With a context that reaches `max_context`. Raises ConfigError if the model can't take so many tokens."""
        chosen = ContextRange(self.context, self.context_limit).choose(max_context, key)
        return self._replace(context=max(self.context, chosen))

    def adapted(self, lora: LoraConfig, freeze_vision: bool) -> dict[str, list[int]]:
        """Those of `linears` and `experts` that get an adapter."""
        shapes = self.linears | self.experts
        chosen = (
            name for found in selected(self.linears, self.experts, lora.target_modules).values() for name in found
        )
        return {name: shapes[name] for name in chosen if not (freeze_vision and _VISION.search(name))}

    def adapter_parameters(self, lora: LoraConfig, freeze_vision: bool) -> int:
        """Each expert has a pair of factors of its own."""
        return lora.rank * sum(
            math.prod(shape[:-2]) * sum(shape[-2:]) * (rank_multiple(name) if name in self.experts else 1)
            for name, shape in self.adapted(lora, freeze_vision).items()
        )


def outline(folder: str, on_meta: Callable[[str], Any] | None = None) -> Shape:
    """`on_meta` builds a model that is not a causal language model."""
    return _from_files(Path(folder)) or outline_of((on_meta or meta_model)(folder))


def meta_model(folder: str, dtype: Any = None) -> Any:
    import torch

    from realsys.models.architecture import model_class, read_config, refuse_loading

    config = read_config(folder)
    try:
        with torch.device("meta"):
            return model_class(config).from_config(config, dtype=dtype or config.dtype, trust_remote_code=False)
    except Exception as error:  # the config classes raise types of their own
        refuse_loading(folder, error)


def outline_of(model: Any) -> Shape:
    from realsys.models.loading import context_range_of
    from realsys.models.lora import adaptable_parameters

    text = model.config.get_text_config()
    settings = text.to_dict() | {names[0]: getattr(text, names[0], None) or 1 for names in _ALIASES.values()}
    shape = _shape(
        settings, {name: list(each.shape) for name, each in model.named_parameters()}, context_range_of(model)
    )
    if not (experts := {name: list(each.shape) for name, each in adaptable_parameters(model).items()}):
        return shape
    chosen = settings.get("num_experts_per_tok") or settings.get("top_k_experts") or 1
    width = settings.get("moe_intermediate_size") or settings.get("intermediate_size") or shape.hidden
    # Shared experts and dense layers add to the width, averaged over the layers.
    dense = sum(each[1] for name, each in shape.linears.items() if name.endswith(("down_proj", "output_linear")))
    counts = [each[0] for name, each in experts.items() if name.endswith(".down_proj")]
    return shape._replace(
        experts=experts,
        routing_bytes=chosen * len(counts) * (1 if max(counts, default=0) <= 256 else 2),
        routed=chosen * shape.hidden,
        feed_forward=chosen * width + dense // shape.layers,
        has_swiglu=False,
    )


def _from_files(folder: Path) -> Shape | None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        text = config.get("text_config") or config
        if any(value for key, value in text.items() if key.endswith("experts")):
            return None  # transformers fuses and renames the experts' tensors as it loads them
        tensors = {name: shape for path in folder.glob("model*.safetensors") for name, shape in _header(path).items()}
        # transformers does not load the layers for multi-token prediction.
        tensors = {name: shape for name, shape in tensors.items() if not name.startswith("mtp.")}
        if config.get("tie_word_embeddings", text.get("tie_word_embeddings")):  # some files store the head anyway
            tensors = {name: shape for name, shape in tensors.items() if not name.endswith("lm_head.weight")}
        shape = _shape(text, tensors, context_range(text))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # transformers will name what is wrong
        return None
    # The files may be missing, or not match the config. Quantised tensors change shape as they load.
    # transformers may have a default for a context that the config leaves out.
    return shape if shape.embeddings and shape.context_limit and "quantization_config" not in config else None


def _header(path: Path) -> TensorShapes:
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
    return {name: entry["shape"] for name, entry in entries.items() if name != "__metadata__"}


def _shape(settings: dict[str, Any], tensors: TensorShapes, context: ContextRange) -> Shape:
    """Raises LookupError if `settings` leaves a size to transformers' defaults."""
    given = {size: settings[name] for size, names in _ALIASES.items() for name in names if settings.get(name)}
    sizes = {size: given[size] for size in _ALIASES}
    heads = sizes.pop("heads")
    head_size = settings.get("head_dim") or sizes["hidden"] // heads
    latent, rotary = settings.get("kv_lora_rank"), settings.get("qk_rope_head_dim") or 0
    if latent and settings.get("qk_nope_head_dim"):
        # The trainer expands the latent, and pads keys and values to one size.
        head_size = max(settings["qk_nope_head_dim"] + rotary, settings.get("v_head_dim") or 0)
    table = [sizes["vocabulary"], sizes["hidden"]]
    matrices = {name: shape for name, shape in tensors.items() if len(shape) == 2 and not _NOT_LINEAR.search(name)}
    kv = (settings.get("num_key_value_heads") or heads) * head_size
    return Shape(
        parameters=sum(map(math.prod, tensors.values())),
        vision=sum(math.prod(shape) for name, shape in tensors.items() if _VISION.search(name)),
        embeddings=math.prod(table) * list(tensors.values()).count(table),
        linears={name.removesuffix(".weight"): shape for name, shape in matrices.items()},
        feed_forward=settings.get("intermediate_size") or 4 * sizes["hidden"],
        queries=heads * head_size,
        kv=kv,
        normalizes_heads=any(".q_norm." in name for name in tensors),
        has_swiglu=settings.get("hidden_act") == "silu" and any(".gate_proj." in name for name in matrices),
        context=context.default,
        context_limit=context.limit,
        cached=_cached(settings, tensors, sizes["layers"], kv),
        latent_queries=heads * (latent + rotary) if latent else 0,
        norms_save=_norms_save(settings, tensors, sizes["hidden"], heads * head_size + kv),
        caps_logits=bool(settings.get("final_logit_softcapping")),
        mixers=_mixers(settings, tensors),
        **sizes,
    )


def _norms_save(settings: dict[str, Any], tensors: TensorShapes, hidden: int, heads: int) -> int:
    """Gemma has two more norms in a layer. A norm that multiplies by 1 + weight also saves what it multiplies."""
    more = 2 if any(".pre_feedforward_layernorm." in name for name in tensors) else 0
    if not _ADDS_ONE.match(settings.get("model_type") or ""):
        return more * hidden
    return (2 + 2 * more) * hidden + (heads if any(".q_norm." in name for name in tensors) else 0)


def _cached(settings: dict[str, Any], tensors: TensorShapes, layers: int, kv: int) -> int:
    """The cache holds what the key and value projections give. If they are fused, that is `kv` numbers each."""
    outputs = collections.defaultdict[int, dict[str, int]](dict)
    for name, shape in tensors.items():
        if (found := _KV_PROJECTION.search(name)) and not _VISION.search(name):
            outputs[int(found["layer"])][found["part"]] = shape[0]
    types, total = settings.get("layer_types") or settings.get("layers_block_type") or (), 0
    for layer in range(layers - (settings.get("num_kv_shared_layers") or 0)):
        if layer < len(types) and types[layer] in _WITHOUT_CACHE:
            continue
        if parts := outputs.get(layer):  # without `v_proj`, Gemma 4 makes its values from the key projection
            total += parts.get("kv_a_proj_with_mqa") or parts["k_proj"] + parts.get("v_proj", parts["k_proj"])
        elif not outputs:
            total += 2 * kv
    return total


def _mixers(settings: dict[str, Any], tensors: TensorShapes) -> Mixers:
    """A mixer is a module with depthwise convolutions. If it also scans, it has an `A_log` for each head."""
    convolutions = collections.defaultdict[str, list[list[int]]](list)
    for name, shape in tensors.items():
        if (found := _CONVOLUTION.match(name)) and len(shape) == 3 and shape[1] == 1 and not _VISION.search(name):
            convolutions[found["mixer"]].append(shape)
    if not convolutions:
        return Mixers()
    mixer, shapes = next(iter(convolutions.items()))
    mixers = Mixers(len(convolutions), sum(shape[0] for shape in shapes), shapes[0][2])
    own = {name.removeprefix(f"{mixer}."): shape for name, shape in tensors.items() if name.startswith(f"{mixer}.")}
    if not (decays := next((shape for name, shape in own.items() if name.endswith("A_log")), None)):
        return mixers
    values = (own.get("out_proj.weight") or own["o_proj.weight"])[1]
    heads = math.prod(decays)
    key_size = next((settings[name] for name in _KEY_SIZES if settings.get(name)), values // heads)
    return mixers._replace(heads=heads, key_size=key_size, values=values, delta_rule="D" not in own)
