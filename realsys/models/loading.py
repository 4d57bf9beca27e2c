"""Loading a transformers model, on the device and in the dtype that suit this machine."""

from pathlib import Path
from typing import Any

import torch
import transformers

from realsys.errors import ConfigError, needs
from realsys.models.source import find_model, is_vlm


def choose_device(index: int) -> torch.device:
    """The `index`-th GPU, wrapping around if there are fewer, or the CPU where there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware multiplies it natively; emulated, it is slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def load_model(folder: str, dtype: torch.dtype, device: torch.device) -> Any:
    transformers.logging.disable_progress_bar()
    if Path(folder, "adapter_config.json").exists() and not Path(folder, "config.json").exists():
        return _load_adapted(folder, dtype, device)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = transformers.AutoModelForImageTextToText if is_vlm(config) else transformers.AutoModelForCausalLM
        model, report = kind.from_pretrained(folder, dtype=dtype, trust_remote_code=False, output_loading_info=True)
    except Exception as error:  # safetensors and the config classes raise types of their own
        raise ConfigError(f"model: {folder} can't be loaded as a causal language model: {error}") from None
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        shown = missing if len(missing) <= 3 else [*missing[:3], "..."]
        raise ConfigError(f"model: the weights in {folder} lack {', '.join(shown)}")
    # Eval mode for training too: with dropout, the trainer's log-probabilities would not be the sampler's.
    return model.to(device).eval()


def _load_adapted(folder: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Load a LoRA checkpoint's base model with the adapter unmerged. Merging would round small changes away."""
    with needs("lora"):
        import peft

    model = load_model(find_model(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path), dtype, device)
    return peft.PeftModel.from_pretrained(model, folder).get_base_model().eval()


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 4096


def vocabulary_size(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def end_tokens(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    """The ids that end an answer. Nothing else is taken from the model's generation config."""
    declared = generation_config.eos_token_id
    ids = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)
