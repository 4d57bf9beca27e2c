"""What is asked of a generation server, and what comes back."""

from dataclasses import dataclass, field

from realsys.errors import RealsysError
from realsys.runs.config import Sampling


class GenerationFailed(RealsysError):
    """A request was refused, or made no progress by its deadline."""


@dataclass
class LLMRequest:
    rid: str
    input_ids: list[int]
    gconfig: Sampling


@dataclass
class LLMResponse:
    input_tokens: list[int]
    output_tokens: list[int] = field(default_factory=list)
    output_logprobs: list[float] = field(default_factory=list)
    output_versions: list[int] = field(default_factory=list)
    stop_reason: str = "abort"  # "stop" or "length" once it is whole
