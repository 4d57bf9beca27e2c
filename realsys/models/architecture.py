"""Which transformers class builds the model in a folder, or why realsys can't train it."""

import json
from pathlib import Path
from typing import Any, NoReturn

import transformers

from realsys.errors import ConfigError

_DEQUANTIZED = ("fp8", "mxfp4")  # transformers can load these as ordinary floating-point weights
_OTHER_HEADS = ("ForMaskedLM", "Classification", "ForQuestionAnswering")
_CAUSAL_REMEDY = "Choose a decoder that generates text, such as a Qwen, Llama or Gemma"


def read_config(folder: str) -> Any:
    """The model's transformers config, set to dequantise its weights. A refusal has two lines: cause and remedy."""
    try:
        settings = json.loads(Path(folder, "config.json").read_bytes())
        kind = settings.get("model_type")
        config = None
        if kind in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the config classes raise types of their own
        refuse_loading(folder, error)
    if config is None:
        remedy = "Upgrade transformers, or choose another model"
        if "auto_map" in settings:
            remedy = "realsys runs no code from a model's folder: upgrade transformers, or choose another model"
        _refuse(folder, f"has the model_type {kind!r}, which transformers {transformers.__version__} lacks", remedy)
    if description := _if_not_causal(config):
        _refuse(folder, f"is {description}, not a causal language model", _CAUSAL_REMEDY)
    if quantization := getattr(config, "quantization_config", None):
        if (method := quantization.get("quant_method", "bitsandbytes")) not in _DEQUANTIZED:
            remedy = "Give the unquantised model, with trainer.lora if memory is short. FP8 and MXFP4 work too"
            _refuse(folder, f"is quantised with {method}, which can't be trained", remedy)
        quantization["dequantize"] = True
    return config


def model_class(config: Any) -> Any:
    """The auto class that builds the architecture which `config` names, with its vision and audio towers."""
    causal, wrapped = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in wrapped:
        return transformers.AutoModelForCausalLM
    if type(config) in causal and causal[type(config)].__name__ in (config.architectures or ()):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def refuse_loading(folder: str, error: Exception) -> NoReturn:
    """transformers' own messages can list hundreds of classes, so only their beginning is shown."""
    cause = " ".join(str(error).split())[:300] or type(error).__name__
    raise ConfigError(f"model: {folder} can't be loaded as a causal language model:\n{cause}") from None


def _if_not_causal(config: Any) -> str | None:
    """What the model is instead, if it does not predict each token from those before it."""
    text, names = config.get_text_config(), config.architectures or [config.model_type]
    if getattr(config, "is_encoder_decoder", False):
        return f"an encoder-decoder ({names[0]})"
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if is_encoder or is_bidirectional or getattr(text, "is_causal", None) is False:
        return f"a bidirectional encoder ({names[0]})"
    generators = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if all(name.endswith(_OTHER_HEADS) for name in names) or not any(type(config) in each for each in generators):
        return f"a {names[0]}"
    return None


def _refuse(folder: str, cause: str, remedy: str) -> NoReturn:
    raise ConfigError(f"model: {folder} {cause}.\n{remedy}")
