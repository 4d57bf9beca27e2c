"""What the memory plan has decided for a run."""

from typing import Literal

from realsys.config.base import Section

DType = Literal["float32", "bfloat16"]


class TrainerPlan(Section):
    micro_batch_tokens: int
    activation_checkpointing: bool
    trunk_tokens: int = 0


class ServerPlan(Section):
    kv_cache_tokens: int
    recurrent_states: int = 0  # how many a hybrid's server holds
    context: int  # the longest sequence that the cache, and the trainer, have room for
    # On each of a server's GPUs, for the memory flag of vLLM or SGLang:
    static_bytes: int  # the weights, the cache and the states
    cache_bytes: int = 0  # the cache and the states alone
    working_bytes: int


class NamedModelPlan(Section):
    dtype: DType
    context: int
    kv_cache_tokens: int = 0  # a model with a score head has no cache
    recurrent_states: int = 0


class Plan(Section):
    """`trainer` or `server` is None if those workers' devices were not known.

    Each such worker then plans for itself.
    """

    dtype: DType
    prompt_tokens: int  # of the longest prompt; 0 if images leave that unknown
    trainer: TrainerPlan | None = None
    server: ServerPlan | None = None
    models: dict[str, NamedModelPlan] = {}
