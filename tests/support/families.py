"""A tiny random model of each family that realsys trains. The list in docs/models.md is made from `FAMILIES`."""

import copy
from dataclasses import dataclass, field

import torch
import transformers

from support.tiny import EOS, WORDS, make_tokenizer
from support.vlms import VLMS


@dataclass(frozen=True)
class Family:
    title: str  # as users know it
    model_type: str
    traits: str  # what sets it apart; the manual groups families by these words
    settings: dict = field(default_factory=dict)  # of its text stack, over `_SIZES`
    batched: bool = True  # whether it decodes in batches and trains on packed rows
    outer: dict | None = None  # for a model with a vision tower: the settings around `text_config`


_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # the usual 0.02 gives nearly uniform logits, which would hide a wrong mask
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
_HEAD = {"head_dim": 16}
_TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_EXPERTS = {**_TOP_2, "num_experts": 4}
_SHARED_EXPERT = {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 16}
_SIGMOID_EXPERTS = {**_TOP_2, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_SLIDING = {**_HEAD, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    **_HEAD,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}

FAMILIES = {
    "llama": Family("Llama, SmolLM", "llama", "", {"tie_word_embeddings": True}),
    "mistral": Family("Mistral", "mistral", "sliding window", {"sliding_window": 7}),
    "qwen2": Family("Qwen2.5", "qwen2", ""),
    "qwen3": Family("Qwen3", "qwen3", "", _HEAD),
    "phi3": Family("Phi-3, Phi-4", "phi3", ""),
    "olmo3": Family("OLMo 3", "olmo3", "sliding window", _SLIDING | {"head_dim": 8}),
    "granite": Family("Granite 3", "granite", "scaled logits", {"logits_scaling": 2.0, "attention_multiplier": 0.3}),
    "cohere2": Family(
        "Command R7B, Command A", "cohere2", "scaled logits", _SLIDING | {"head_dim": 8, "logit_scale": 0.5}
    ),
    "phi": Family("Phi-2", "phi", "logits with a bias"),
    "qwen3_moe": Family("Qwen3 MoE", "qwen3_moe", "experts", _HEAD | _QWEN_EXPERTS),
    "mixtral": Family("Mixtral", "mixtral", "experts", {"num_local_experts": 4}),
    "glm4_moe": Family("GLM-4.5", "glm4_moe", "experts", _HEAD | _SIGMOID_EXPERTS),
    "gpt_oss": Family(
        "gpt-oss",
        "gpt_oss",
        "attention sinks, experts",
        _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    ),
    "deepseek_v3": Family(
        "DeepSeek-V3",
        "deepseek_v3",
        "latent attention, experts",
        _SIGMOID_EXPERTS
        | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24}
        | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    ),
    "glm4_moe_lite": Family(
        "GLM-4.7-Flash",
        "glm4_moe_lite",
        "latent attention, experts",
        _SIGMOID_EXPERTS
        | {"num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 24}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 24},
    ),
    "gemma2": Family(
        "Gemma 2",
        "gemma2",
        "soft caps",
        _SLIDING | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3_text": Family("Gemma 3 (1B)", "gemma3_text", "sliding window", _SLIDING | {"query_pre_attn_scalar": 16}),
    "gemma4_text": Family(
        "Gemma 4",
        "gemma4_text",
        "shared KV, per-layer embeddings, soft caps",
        _SLIDING
        | {"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"global_head_dim": 32, "vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 8}
        | {"final_logit_softcapping": 4.0},
    ),
    "qwen3_5_text": Family("Qwen3.5, text only", "qwen3_5_text", "linear attention", _DELTA_NET),
    "qwen3_5_moe_text": Family(
        "Qwen3.5 MoE", "qwen3_5_moe_text", "linear attention, experts", _DELTA_NET | _SHARED_EXPERT
    ),
    "qwen3_next": Family("Qwen3-Next", "qwen3_next", "linear attention, experts", _DELTA_NET | _SHARED_EXPERT),
    "lfm2": Family("LFM2", "lfm2", "convolutions", _CONVOLUTION | {"block_multiple_of": 16}),
    "lfm2_moe": Family(
        "LFM2 MoE", "lfm2_moe", "convolutions, experts", _CONVOLUTION | _QWEN_EXPERTS | {"num_dense_layers": 1}
    ),
    "olmo_hybrid": Family("OLMo Hybrid", "olmo_hybrid", "linear attention", _DELTA_NET | {"head_dim": 8}),
    "kimi_linear": Family(
        "Kimi Linear",
        "kimi_linear",
        "linear and latent attention, experts",
        {"layer_types": _DELTA_NET["layer_types"], "linear_head_dim": 16, "linear_num_heads": 2}
        | {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
        | {"v_head_dim": 16, **_QWEN_EXPERTS},
    ),
    "nemotron_h": Family(
        "Nemotron-H, Nemotron 3",
        "nemotron_h",
        "Mamba-2, experts",
        _HEAD
        | {"layers_block_type": ["mamba", "attention", "mlp", "moe"], "num_hidden_layers": 4, "chunk_size": 8}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
        | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, **_TOP_2},
    ),
    "falcon_h1": Family(
        "Falcon-H1",
        "falcon_h1",
        "Mamba-2 beside attention",
        _MAMBA | {"mamba_d_ssm": 64, "head_dim": 8, "lm_head_multiplier": 0.5},
    ),
    "bamba": Family("Bamba", "bamba", "Mamba-2", _MAMBA | {"attn_layer_indices": [1], "mamba_n_groups": 2}),
    "jamba": Family(
        "Jamba",
        "jamba",
        "Mamba-1, experts",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
        batched=False,
    ),
    "granitemoehybrid": Family(
        "Granite 4",
        "granitemoehybrid",
        "Mamba-2, experts",
        _MAMBA
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16}
        | {"logits_scaling": 2.0, "attention_multiplier": 0.3, "position_embedding_type": "nope"},
    ),
    "olmoe": Family("OLMoE", "olmoe", "experts", {"num_experts": 4, "num_experts_per_tok": 2}),
    "gemma4_moe": Family(
        "Gemma 4 MoE",
        "gemma4_text",
        "sliding window, experts",
        _SLIDING
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
}

# tests/models/test_image_inputs.py gives images to those that read them.
_WITH_TOWERS = {
    "qwen2_5_vl": ("Qwen2.5-VL", "images, multimodal RoPE"),
    "qwen3_vl": ("Qwen3-VL", "images, multimodal RoPE, deepstack"),
    "qwen3_5": ("Qwen3.5", "images, multimodal RoPE, linear attention"),
    "gemma3": ("Gemma 3", "images with bidirectional attention, sliding window"),
    "gemma4": ("Gemma 4 with its tower", "images with bidirectional attention, per-layer embeddings"),
    "mistral3": ("Mistral 3", "trains only on text, and keeps its vision tower"),
}
for _name, (_title, _traits) in _WITH_TOWERS.items():
    FAMILIES[_name] = Family(_title, _name, _traits, VLMS[_name].text, outer=VLMS[_name].outer)


def make_family(name, seed=0):
    """With transformers' plain attention and experts, so that it can serve as the reference."""
    family = FAMILIES[name]
    settings = _SIZES | family.settings
    kind = transformers.AutoModelForCausalLM
    if family.outer is not None:
        settings, kind = {"text_config": settings, **family.outer}, transformers.AutoModelForImageTextToText
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family.model_type, **copy.deepcopy(settings))
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    with torch.no_grad():
        # Norms, biases and routers often start as constants, which would hide their being ignored or lost.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
                tensor += 0.1 * torch.randn_like(tensor)
    return model


def save_family(folder, name, seed=0):
    make_family(name, seed).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_plainly(folder, kind):
    """The model in `folder`, loaded by its own class `kind`, with no tensor missing or left over."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = kind.from_pretrained(folder, dtype=torch.float32, **options)
    assert not any(report.values()), report
    return model.eval()
