"""What a run, an evaluation or a standalone server asks of memory."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import NamedTuple

from realsys.config import RunConfig, ServerConfig, TrainerConfig
from realsys.config.devices import SERVER, TRAINER
from realsys.config.plan import DType
from realsys.config.training import LoraConfig
from realsys.limits import PIECE_CHARACTERS, surely_over
from realsys.models.outline import Shape, outline

_TEMPLATE_TOKENS = 64  # allowed for what a chat template adds, such as a default system prompt
_SHORT_PROMPT_BYTES = 256  # up to here, counting bytes in place of tokens changes no plan much


class NamedNeed(NamedTuple):
    """The bytes that one rank of a named model's server takes, and how many ranks the server has."""

    weights: float
    working: float
    cache: float
    ranks: int


@dataclasses.dataclass(frozen=True)
class Workload:
    shape: Shape
    dtype: DType
    server: ServerConfig
    trainer: TrainerConfig
    sequences: int  # how many one server decodes at once
    prompt: int = 0  # tokens of the longest prompt
    answer: int = 0  # max_new_tokens in training
    eval_answer: int = 0  # max_new_tokens in evaluation, or 0 if there is none
    eval_follows: bool = False  # whether `eval_answer` defaults to `answer`
    eval_sequences: int = 0  # how many an evaluation decodes at once
    open_ended: bool = False  # whether a sequence may outgrow prompt and answer, and fill the context
    group_size: int = 1
    ranks: int = 1
    servers: int = 1
    light_workers: int = 0  # processes that don't import torch
    updates: bool = True  # whether the servers receive new versions
    broadcasts: bool = False  # whether those go from the trainer's GPUs to SGLang's or vLLM's
    named: dict[str, NamedNeed] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @functools.cached_property
    def adapted(self) -> dict[str, list[int]]:
        return self.shape.adapted(self.trainer.lora, self.trainer.freeze_vision) if self.trainer.lora else {}

    @functools.cached_property
    def adapter(self) -> int:
        """The number of LoRA parameters. They are float32."""
        lora = self.trainer.lora
        return self.shape.adapter_parameters(lora, self.trainer.freeze_vision) if lora else 0

    @functools.cached_property
    def layer_matrices(self) -> int:
        """The parameters of the language model's linear layers and experts."""
        adapted = self.shape.adapted(LoraConfig(), freeze_vision=True)
        return sum(math.prod(shape) for name, shape in adapted.items() if not name.endswith("gate.weight"))

    @functools.cached_property
    def fuses_mlp(self) -> bool:
        """Whether the trainer can use its SwiGLU kernel, which keeps half as many activations."""
        mlp = "gate_proj", "up_proj", "down_proj"
        return self.ranks == 1 and not any(name.endswith(mlp) for name in self.adapted)

    @property
    def has_trunks(self) -> bool:
        """Whether the trainer can compute a beginning once for several micro-batches, if the samples have no images."""
        return self.ranks == 1 and not self.shape.mixers.layers

    @property
    def context(self) -> int:
        return min(self.shape.context, self.server.max_context or 1 << 62, self.server.kv_cache_tokens or 1 << 62)

    @property
    def longest_sample(self) -> int:
        """The most tokens in a single-turn episode."""
        return min(self.context, self.prompt + self.answer)

    @property
    def needed_context(self) -> int:
        """The smallest context that the plan may choose."""
        if self.open_ended and self.server.max_context:
            return self.context
        return min(self.context, self.prompt + max(self.answer, self.eval_answer))


def decide_dtype(given: str, native_bfloat16: bool) -> DType:
    """`auto` picks bfloat16 only with native support, since emulated bfloat16 is slower than float32."""
    return "bfloat16" if given == "bfloat16" or (given == "auto" and native_bfloat16) else "float32"


def run_workload(run: RunConfig, shape: Shape, dtype: DType, prompt: int, eval_rows: int = 1 << 40) -> Workload:
    servers, rollout = run.servers, run.rollout
    groups = min(rollout.max_concurrent or 1 << 62, (rollout.max_staleness + 1) * run.trainer.batch_size)
    has_turns = any(each.path != "single_turn" for each in run.all_workflows)
    has_images = bool(shape.vision) and not prompt  # see `longest_prompt`
    return Workload(
        shape.with_context(run.server.max_context),
        dtype,
        run.server,
        run.trainer,
        sequences=min(run.server.max_running, math.ceil(groups / max(1, servers)) * rollout.group_size),
        prompt=prompt,
        answer=max(each.run.sampling.max_new_tokens for each in run.train_sources.values()),
        eval_answer=max((each.run.eval_sampling.max_new_tokens for each in run.eval_sources.values()), default=0),
        eval_follows=bool(run.data.eval and not run.eval.max_new_tokens),
        eval_sequences=min(eval_rows, run.eval.limit or eval_rows) * run.eval.samples,
        open_ended=has_turns or has_images,
        group_size=rollout.group_size,
        ranks=run.workers[TRAINER].count,
        servers=0 if run.server.urls else servers,
        light_workers=3 + sum(each.count for name, each in run.workers.items() if name not in (TRAINER, SERVER)),
    )


def longest_prompt(run: RunConfig, texts: list[str], model_folder: str, has_images: bool = False) -> int:
    """An upper estimate of the longest prompt's tokens, from the longest `texts`. A token is at least a byte.

    Only the model's processor can count an image's tokens. So with images this is the run's limit, or 0 for unknown.
    """
    if has_images:
        return run.data.max_prompt_tokens or 0
    tokens = max((len(text.encode(errors="replace")) for text in texts), default=0)
    if tokens > _SHORT_PROMPT_BYTES:
        limit = tokens if tokens <= PIECE_CHARACTERS else run.server.max_context or outline(model_folder).context
        tokens = (
            _count_tokens(texts, Path(model_folder, "tokenizer.json"), run.data.max_prompt_tokens or limit) or tokens
        )
    return min(tokens + _TEMPLATE_TOKENS, run.data.max_prompt_tokens or 1 << 62)


def _count_tokens(texts: list[str], path: Path, limit: int) -> int | None:
    """The most tokens in any of `texts`. A text far over `limit` counts as `limit`, and is not tokenised whole."""
    from tokenizers import Tokenizer  # the library under transformers, which imports a second faster

    try:
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if any(surely_over(limit, text, tokenizer.encode) for text in texts):
            return limit
        return max(len(tokenizer.encode(text)) for text in texts)
    except Exception:  # the library raises a plain Exception, also if the file is missing
        return None
