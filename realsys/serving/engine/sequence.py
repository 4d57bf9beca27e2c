"""One generation, from its request to its end."""

import random
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from realsys.models.cuda.transfer import Download
from realsys.models.vision import Images
from realsys.serving.engine.logit_rules import Cutoffs, Penalties
from realsys.serving.guidance import Guide
from realsys.serving.text import StopStrings

MAX_TOP_LOGPROBS = 20


@dataclass(eq=False)
class Sequence(Penalties, Cutoffs):
    """Readers need no lock: the engine's thread only appends, to `versions` last, and sets `finish` after that."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    stop_ids: frozenset[int] = frozenset()
    seed: int = field(default_factory=lambda: random.getrandbits(62))
    min_new_tokens: int = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stops: StopStrings | None = None
    guide: Guide | None = None
    images: Images | None = None
    earlier: int = 0  # of the prompt's last tokens, how many an interrupted request had generated
    salt: str = ""  # sequences with different salts share no cache
    score_prompt: bool = False
    score_from: int = 1  # the first token that is scored; `prompt_logprobs` has 0 for those before it
    top_logprobs: int = 0
    wants_mask: bool = False  # also return the tokens that truncation kept, and renormalised log-probabilities
    routing_from: int | None = None  # also return the experts that the tokens from this position on were routed to
    rid: str = ""

    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    best: list[np.ndarray] = field(default_factory=list)  # with `top_logprobs`: each token's (token, logprob) records
    masks: list[list[int] | None] = field(default_factory=list)  # only with `wants_mask`
    routing: list[Download] = field(default_factory=list)  # rows from `routing_from` on; complete once `finish` is set
    routed: int = 0  # the position up to which `routing` has them
    versions: list[int | str] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    admitted: bool = False  # stays true when the sequence is requeued
    slot: int = -1  # while running: the index of its state in the engine's host and device buffers
    cached_tokens: int = 0
    matched: int | str | None = None  # the token or string that stopped it
    error: str = "the model's logits are not finite"
    finish: Literal["stop", "length", "abort", "error"] | None = None
    cancelled: bool = False  # the only field that other threads write

    @property
    def answer(self) -> list[int]:
        """All generated tokens, including those from before an interruption."""
        return self.prompt[-self.earlier :] + self.output if self.earlier else self.output

    def shares_scoring(self, other: "Sequence") -> bool:
        """Whether `other` only waits to be scored, after the same tokens as this one."""
        start = self.score_from
        waits = other.score_prompt and not (other.prompt_logprobs or other.max_new_tokens or other.images)
        return waits and other.score_from == start < len(other.prompt) and other.prompt[:start] == self.prompt[:start]

    def take_unrouted(self) -> range:
        """The computed positions whose routing is wanted and not yet kept. The caller must add it to `routing`."""
        if self.routing_from is None:
            return range(0)
        positions, self.routed = range(max(self.routing_from, self.routed), self.length - 1), self.length - 1
        return positions

    def last_tokens(self, count: int) -> list[int]:
        """The last `count` tokens of `answer`, without copying all of it."""
        missing = min(self.earlier, count - len(self.output))
        return self.prompt[-missing:] + self.output if missing > 0 else self.output[-count:]

    @property
    def too_short(self) -> bool:
        return self.earlier + len(self.output) < self.min_new_tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)
