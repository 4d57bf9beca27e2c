"""Tiny random models with vision towers, with processor files in the form that the real ones have."""

import base64
import io
import json
import random
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<eos>", "<pad>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|video|>"]
EOS, PAD, START, END, IMAGE, VIDEO = range(6)
VOCABULARY = len(SPECIAL) + 256


class Vlm(NamedTuple):
    text: dict
    outer: dict
    processor: dict  # preprocessor_config.json
    mark: str  # what the chat template writes for an image
    processor_settings: dict | None = None  # processor_config.json


_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 512, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": PAD}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.2}
_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2}
_SLIDING = {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA_4 = {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_GEMMA_4 |= {"pad_token_id": PAD}


def _qwen(processor, text, tower, sections=(4, 2, 2)):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), "partial_rotary_factor": 1.0}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO}
    tokens |= {"vision_start_token_id": START, "vision_end_token_id": END}
    return Vlm(
        {"head_dim": 16} | text | {"rope_parameters": rope},
        {"vision_config": _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32} | tower, **tokens},
        {"processor_class": processor, "image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        | {"min_pixels": 64, "max_pixels": 4096},
        "<|vision_start|><|image_pad|><|vision_end|>",
    )


_GRID = {"num_position_embeddings": 16}
_DEEPSTACK = _GRID | {"deepstack_visual_indexes": [0, 1]}
VLMS = {
    "qwen2_vl": _qwen("Qwen2VLProcessor", {"head_dim": 8}, {"embed_dim": 16, "hidden_size": 32}, (2, 1, 1)),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor", {"head_dim": 8}, {"window_size": 16, "fullatt_block_indexes": [1]}, (2, 1, 1)
    ),
    "qwen3_vl": _qwen("Qwen3VLProcessor", {"num_hidden_layers": 3}, _DEEPSTACK),
    "qwen3_vl_moe": _qwen("Qwen3VLProcessor", _EXPERTS, _DEEPSTACK),
    "qwen3_5": _qwen("Qwen3VLProcessor", _DELTA_NET, _GRID),
    "qwen3_5_moe": _qwen("Qwen3VLProcessor", _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}, _GRID),
    "gemma3": Vlm(
        _SLIDING | {"query_pre_attn_scalar": 16},
        {"vision_config": _TOWER | _LAYER | {"image_size": 24, "vision_use_head": False}, "mm_tokens_per_image": 9}
        | {"boi_token_index": START, "eoi_token_index": END, "image_token_index": IMAGE},
        {"processor_class": "Gemma3Processor", "image_processor_type": "Gemma3ImageProcessor"}
        | {"size": {"height": 24, "width": 24}},
        "<|vision_start|>",
        {"image_seq_length": 9},
    ),
    "gemma4": Vlm(
        _SLIDING | _GEMMA_4 | {"use_bidirectional_attention": "vision"},
        {"vision_config": _TOWER | _LAYER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256}}
        | {"boi_token_id": START, "eoi_token_id": END, "image_token_id": IMAGE, "video_token_id": 6}
        | {"audio_token_id": VIDEO},
        {"processor_class": "Gemma4Processor", "image_processor_type": "Gemma4ImageProcessor"}
        | {"patch_size": 4, "max_soft_tokens": 70},
        "<|image_pad|>",
    ),
    "mistral3": Vlm(
        {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
        {"vision_config": _TOWER | _LAYER | {"head_dim": 8, "image_size": 64}, "image_token_index": IMAGE},
        {"processor_class": "PixtralProcessor", "image_processor_type": "PixtralImageProcessor"}
        | {"patch_size": 4, "size": {"longest_edge": 64}},
        "<|image_pad|>",
        {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<|image_pad|>"}
        | {"image_break_token": "<|vision_start|>", "image_end_token": "<|vision_end|>"},
    ),
}

_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<eos>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def make_vlm(name, seed=0):
    """With transformers' plain attention and experts, so that it can serve as the reference."""
    vlm = VLMS[name]
    outer = json.loads(json.dumps({"text_config": _TEXT | vlm.text, "initializer_range": 0.2, **vlm.outer}))
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(name, **outer), attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for tensor in model.parameters():  # some start as constants: Gemma 3's projector would give only zeros
            if tensor.numel() > 1 and tensor.min() == tensor.max():
                tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def save_vlm(folder, name, processor=True):
    vlm, words = VLMS[name], [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    make_vlm(name).save_pretrained(folder)
    inner = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    named = {"boi_token": SPECIAL[START], "eoi_token": SPECIAL[END], "image_token": SPECIAL[IMAGE]}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens=named | dict.fromkeys(["audio_token", "boa_token", "eoa_token"], SPECIAL[VIDEO]),
        chat_template=_TEMPLATE.replace("MARK", vlm.mark),
    ).save_pretrained(folder)
    if processor:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(vlm.processor))
    if processor and vlm.processor_settings:
        Path(folder, "processor_config.json").write_text(json.dumps(vlm.processor_settings))
    return str(folder)


def picture(width, height, seed=0):
    """Noise, so that every patch differs."""
    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))


def in_base64(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def reference_logprobs(model, processor, ids, pictures, first, sampled=(), temperature=1.0):
    """The log-probabilities of `ids[first:]`, from one pass of transformers with all pictures at once.

    transformers refuses an image token that has no image. So those at the indices `sampled` go in under another id.
    """
    inputs, row = {}, torch.tensor([ids])
    stand_in = PAD if model.config.model_type == "gemma4" else VOCABULARY  # Gemma 4 embeds an image token as padding
    row[0, [index for index in sampled if ids[index] == IMAGE]] = stand_in
    if pictures:
        inputs = processor(text=[str(processor.image_token) * len(pictures)], images=[pictures], return_tensors="pt")
        inputs = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
        inputs |= {name: (row == IMAGE).long() for name in inputs if name.endswith("token_type_ids")}
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, args: args[0].masked_fill(args[0] == VOCABULARY, IMAGE)):
        logits = model(input_ids=row, use_cache=False, **inputs).logits[0, first - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(logits)), ids[first:]]
