"""One generation, from its request to its end."""

import random
from dataclasses import dataclass, field
from typing import Literal


@dataclass(eq=False)
class Sequence:
    """The engine's thread only appends, `versions` last, and sets `finish` after that. So readers need no lock."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    stop_ids: frozenset[int] = frozenset()
    seed: int = field(default_factory=lambda: random.getrandbits(62))
    score_prompt: bool = False

    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Literal["stop", "length", "abort", "error"] | None = None
    cancelled: bool = False  # the one field that others write

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)
