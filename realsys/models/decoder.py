"""The language model inside a model that may also have vision or audio towers."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_PEFT_PREFIX = "base_model.model."


def is_multimodal(model: Any) -> bool:
    """Whether a loaded model, or its config, wraps a language model. `is_vlm` says whether we can give it images."""
    config = getattr(model, "config", model)
    return config.get_text_config() is not config


def text_stack(model: Any) -> Any:
    """The layers between the embeddings and the output head."""
    return (model.get_decoder() if is_multimodal(model) else model).base_model


def with_current_names(saved: Mapping[str, T], model: Any) -> dict[str, T]:
    """Migrate a checkpoint's tensors, whose names begin with a parameter's name, to the names in `model`.

    Checkpoints of format 1 have Qwen3.5, Llama 4 and the like as a `ForCausalLM`, without the wrapper and its towers.
    """
    paths = {module: f"{name}." for name, module in model.named_modules()}
    stack = paths[text_stack(model)]
    if not is_multimodal(model) or any(name.removeprefix(_PEFT_PREFIX).startswith(stack) for name in saved):
        return dict(saved)
    moves = {"model.": stack, "lm_head.": paths[model.get_output_embeddings()]}

    def renamed(name: str) -> str:
        prefix = _PEFT_PREFIX if name.startswith(_PEFT_PREFIX) else ""
        first, dot, rest = name.removeprefix(prefix).partition(".")
        return prefix + moves.get(first + dot, first + dot) + rest

    return {renamed(name): value for name, value in saved.items()}


def without_frozen_towers(saved: Mapping[str, T], model: Any) -> dict[str, T]:
    """Drop optimiser state for towers that are frozen. Checkpoints of format 1 have it for Gemma 3n and Gemma 4."""
    inner = {*text_stack(model).modules(), model.get_output_embeddings()}
    frozen = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if module not in inner and not any(each.requires_grad for each in module.parameters())
    )
    return {name: value for name, value in saved.items() if not name.startswith(frozen)}
