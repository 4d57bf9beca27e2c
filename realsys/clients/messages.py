"""Requests to a generation server, and its responses."""

import base64
import io
import uuid
from dataclasses import dataclass, field
from typing import Any

from realsys.config import Sampling
from realsys.errors import ConfigError, RealsysError
from realsys.validation import validate


class GenerationFailed(RealsysError):
    """A request was refused, or made no progress by its deadline."""


@dataclass
class LLMRequest:
    """`gconfig` may be a dict, and an image base64 text, a file's bytes or a PIL image."""

    rid: str = field(default_factory=lambda: uuid.uuid4().hex)
    input_ids: list[int] = field(default_factory=list)
    gconfig: Sampling = field(default_factory=Sampling)
    image_data: Any = None
    seed: int | None = None
    return_sampling_mask: bool = False  # the built-in server then also gives log-probabilities from after truncation
    routing_from: int | None = None  # the built-in server then gives the experts of the tokens from this position on

    def __post_init__(self) -> None:
        self.rid, self.gconfig = str(self.rid), validate(Sampling, self.gconfig)
        ids: Any = self.input_ids.tolist() if hasattr(self.input_ids, "tolist") else self.input_ids
        if not isinstance(ids, list | tuple) or not ids or not all(type(token) is int for token in ids):
            raise ConfigError(f"input_ids should be a list of token ids, with at least one, not {ids!r:.60}")
        self.input_ids = list(ids)
        if (images := self.image_data) is not None:
            self.image_data = [inline(image) for image in (images if isinstance(images, list | tuple) else [images])]


@dataclass
class LLMResponse:
    """A response also ends as "length" when it fills the context, so a prompt that fills it alone gets no tokens."""

    input_tokens: list[int]
    output_tokens: list[int] = field(default_factory=list)
    output_logprobs: list[float] = field(default_factory=list)
    output_versions: list[int] = field(default_factory=list)
    stop_reason: str = "abort"  # "stop" or "length" once the response is complete
    latency: float = 0.0  # seconds
    ttft: float = 0.0  # seconds until the first token
    input_images: list[str] = field(default_factory=list)
    # For each token, the ids that top-k, top-p and min-p kept, or None if over 256. Only if it was asked for.
    sampling_mask: list[list[int] | None] = field(default_factory=list)
    # The experts of each token of prompt and output but the last, from the request's `routing_from` on.
    # An entry has every expert layer's choices in turn, as uint8, or as int16 for more than 256 experts.
    routing: list[bytes] = field(default_factory=list, repr=False)


def inline(image: Any) -> str:
    if hasattr(image, "save"):
        image.convert("RGB").save(file := io.BytesIO(), "PNG")
        image = file.getvalue()
    if not isinstance(image, str | bytes):
        raise ConfigError(f"an image should be base64 text, a file's bytes or a PIL image, not {image!r:.60}")
    return image if isinstance(image, str) else base64.b64encode(image).decode()
