"""Loading a transformers model, on the device and in the dtype that suit this machine."""

import copy
import re
from typing import Any

import torch
import transformers

from realsys.errors import ConfigError
from realsys.models.adapter_folder import merged_adapter
from realsys.models.architecture import model_class, read_config, refuse_loading
from realsys.models.context import ContextRange, context_range
from realsys.models.decoder import is_multimodal, text_stack
from realsys.models.saved_adapter import open_adapter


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
    config = read_config(folder)
    options = {"config": config, "dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
    try:
        model, report = model_class(config).from_pretrained(folder, **options)
        if report["missing_keys"] and _has_text_class(model):  # some fine-tunes drop the tower but keep its config
            model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    except Exception as error:  # safetensors and the config classes raise types of their own
        refuse_loading(folder, error)
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        shown = missing if len(missing) <= 3 else [*missing[:3], "..."]
        raise ConfigError(f"model: the weights in {folder} lack {', '.join(shown)}")
    if saved := merged_adapter(folder):
        adapter = open_adapter(model, saved)
        for name, parameter in model.named_parameters():
            adapter.merge_rows(name, 0, parameter.data)
    # Eval mode for training too: with dropout, the trainer's log-probabilities would not be the sampler's.
    return model.to(device).eval()


def load_checkpoint(saved: str, original: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The weights in `saved`, as the architecture of `original`. A checkpoint of format 1 may lack its towers."""
    model = load_model(saved, dtype, torch.device("cpu"))
    if not is_multimodal(model) and is_multimodal(transformers.AutoConfig.from_pretrained(original)):
        text, model = model, load_model(original, dtype, torch.device("cpu"))
        text_stack(model).load_state_dict(text_stack(text).state_dict())
        model.get_output_embeddings().load_state_dict(text.get_output_embeddings().state_dict())
    return model.to(device)


def _has_text_class(model: Any) -> bool:
    causal, kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, type(model.config)
    return kind in causal and causal[kind] is not type(model)


def kept_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors, such as routers', that transformers would leave in float32 if it loaded `model` in `dtype`."""
    with torch.device("meta"):
        rounded = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    patterns = [each.replace("*", ".*") for each in model._keep_in_fp32_modules_strict or ()]
    return {
        name
        for name, tensor in (*rounded.named_parameters(), *rounded.named_buffers())
        if tensor.dtype is torch.float32 or any(re.search(pattern, name) for pattern in patterns)
    }


def context_range_of(model: Any) -> ContextRange:
    text = model.config.get_text_config()
    # Some configs have this under another name, which `to_dict` keeps.
    return context_range(text.to_dict() | {"max_position_embeddings": getattr(text, "max_position_embeddings", None)})


def context_length(model: Any, max_context: int | None = None) -> int:
    """Raises ConfigError if the model can't take `max_context` tokens."""
    return context_range_of(model).choose(max_context)


def vocabulary_size(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]
