"""A request's sampling parameters, under vLLM's names. A dialect with other names overrides those fields."""

from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from realsys.limits import MAX_SEQUENCES, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from realsys.serving.api.http import Body
from realsys.serving.engine.sequence import MAX_TOP_LOGPROBS

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # stop at the first bad entry: a list may have millions
StrictWhole = Annotated[int, Field(ge=0, lt=1 << 62)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def batched(prompts: Any) -> Any:
    """Wrap a single prompt in a list, and leave a list of prompts as it is. A prompt is text or a list of ids."""
    return prompts if isinstance(prompts, list) and prompts and isinstance(prompts[0], list | str) else [prompts]


def _token_keys(bias: Any) -> Any:
    if not isinstance(bias, dict):
        return bias
    return {int(key) if key.isdecimal() else key: value for key, value in bias.items()}  # JSON's keys are text


class SamplingParams(Body):
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    max_tokens: StrictWhole | None = 16  # None fills the context
    min_tokens: StrictWhole = 0
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=2)] = 1.0
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_token_keys)] = {}
    seed: int | None = None
    stop: Annotated[
        Many[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]],
        Field(max_length=MAX_STOP_STRINGS),
        BeforeValidator(listed),
    ] = []
    stop_token_ids: Many[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # accepted and ignored: the tokenizer's own decoding is used
    regex: str | None = Field(None, alias="guided_regex")
    json_schema: Any = Field(None, alias="guided_json")

    def spelling(self, name: str) -> str:
        """The field's name in this dialect."""
        return type(self).model_fields[name].alias or name
