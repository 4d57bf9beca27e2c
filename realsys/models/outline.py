"""A model's sizes, from its config alone: it is built on torch's meta device, where weights take no memory."""

from typing import NamedTuple

from realsys.errors import ConfigError
from realsys.runs.config.training import Lora


class Shape(NamedTuple):
    dtype: str
    parameters: int
    trained: int  # of them, without an adapter
    adapter: int  # the parameters of the run's adapter, or of a default one
    layers: int
    hidden: int
    feed_forward: int  # the width that one token passes through
    kv: int  # numbers in a layer's keys for one token
    vocabulary: int
    context: int


def outline(folder: str, dtype: str, lora: Lora | None, freeze_vision: bool) -> Shape:
    import torch
    import transformers

    from realsys.models.loading import choose_dtype, context_length, vocabulary_size
    from realsys.models.lora import _targets
    from realsys.models.vision import ARCHITECTURES, sees, text_stack

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        looks = config.model_type in ARCHITECTURES
        with torch.device("meta"):
            model = (
                transformers.AutoModelForImageTextToText if looks else transformers.AutoModelForCausalLM
            ).from_config(config, trust_remote_code=False)
    except Exception as error:  # the config classes raise types of their own
        raise ConfigError(f"model: {folder} can't be loaded as a causal language model: {error}") from None
    lora, text = lora or Lora(), config.get_text_config()
    heads = text.num_attention_heads
    experts = getattr(text, "num_experts_per_tok", None) or 1
    width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    trained = {*model.parameters()}
    if sees(model) and freeze_vision:
        trained = {*text_stack(model).parameters(), model.get_output_embeddings().weight}
    adapted = _targets(model, lora.target_modules, freeze_vision).values()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return Shape(
        dtype=str(choose_dtype(dtype, device)).removeprefix("torch."),
        parameters=model.num_parameters(),
        trained=sum(each.numel() for each in trained),
        adapter=lora.rank * sum(sum(layer.get_parameter("weight").shape) for layer in adapted),
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        feed_forward=experts * (width or 4 * text.hidden_size),
        kv=(getattr(text, "num_key_value_heads", None) or heads)
        * (getattr(text, "head_dim", None) or text.hidden_size // heads),
        vocabulary=vocabulary_size(model),
        context=context_length(model),
    )
