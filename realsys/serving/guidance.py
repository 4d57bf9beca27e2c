"""Constrained decoding to a regular expression or a JSON schema, through llguidance."""

import functools
import json
import math
import threading
from typing import Any

import numpy
import torch
from torch import Tensor

from realsys.errors import ConfigError, needs
from realsys.limits import MAX_GRAMMAR_CHARACTERS, parse_json
from realsys.serving.schema_cycles import endless_reference

GUIDANCE_FAILED = "guidance failed"


class Guide:
    def __init__(self, matcher: Any, end_tokens: frozenset[int]) -> None:
        self._matcher, self._end_tokens = matcher, end_tokens

    @property
    def complete(self) -> bool:
        """Whether nothing but an end token may follow."""
        return self._matcher.is_stopped()

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._end_tokens)

    def allowed_bits(self, vocabulary: int) -> numpy.ndarray:
        """A bit for each token that may come next, eight to a byte with the lowest first."""
        bits = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
        allowed = numpy.unpackbits(bits, count=vocabulary, bitorder="little")
        allowed[list(self._end_tokens)] = self._matcher.is_accepting()
        return numpy.packbits(allowed, bitorder="little")

    def advance(self, token: int) -> str | None:
        """Consume a sampled token. Returns an error message, or None."""
        if token not in self._end_tokens:
            self._matcher.consume_token(token)
        return f"{GUIDANCE_FAILED}: {self._matcher.get_error()[:300]}" if self._matcher.is_error() else None


def forbid(logits: Tensor, allowed_bits: Tensor) -> None:
    """Set the logits of forbidden tokens to -inf, in place. Each row of `allowed_bits` is from `Guide.allowed_bits`."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    logits.masked_fill_((allowed_bits[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


class Guides:
    """Makes the guides of one model. Safe from any thread."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens
        self._lock = threading.Lock()
        self._ll_tokenizer: Any = None
        self._compile = functools.lru_cache(32)(self._compile_uncached)

    def make(self, regex: str | None, schema: Any) -> Guide:
        with self._lock:
            return self._compile(_grammar_text(regex, schema), regex is not None).copy()

    def _compile_uncached(self, text: str, is_regex: bool) -> Guide:
        with needs("guidance"):
            import llguidance
            import llguidance.hf
        try:
            size = max(self._vocabulary, len(self._tokenizer))
            self._ll_tokenizer = self._ll_tokenizer or llguidance.hf.from_tokenizer(self._tokenizer, size)
        except ValueError as error:
            raise ConfigError(f"guidance does not work with this model's tokenizer ({error})") from None
        return Guide(_matcher(self._ll_tokenizer, text, is_regex), self._end_tokens)


def check_grammar(regex: str | None, schema: Any) -> None:
    """Raise ConfigError for a regex or schema that a server would refuse. No model is needed."""
    with needs("guidance"):
        import llguidance
    _matcher(llguidance.LLTokenizer("byte"), _grammar_text(regex, schema), regex is not None)


def _grammar_text(regex: str | None, schema: Any) -> str:
    text = regex if regex is not None else schema if isinstance(schema, str) else json.dumps(schema)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ConfigError(f"it is over {MAX_GRAMMAR_CHARACTERS:,} characters long")
    return text


def _matcher(ll_tokenizer: Any, text: str, is_regex: bool) -> Any:
    import llguidance

    try:
        if is_regex:
            grammar = llguidance.LLMatcher.grammar_from_regex(text)
        elif reference := endless_reference(parse_json(text)):
            raise ValueError(f"the $ref {reference!r} always leads to another, so no finite value matches it")
        else:  # fix the whitespace, or a small model may generate nothing but whitespace
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=layout)
        matcher = llguidance.LLMatcher(ll_tokenizer, grammar, log_level=0)
    except ValueError as error:
        raise ConfigError(str(error)[:300]) from None
    if matcher.is_error():
        raise ConfigError(matcher.get_error()[:300])
    (trial := matcher.deep_copy()).compute_bitmask()
    if trial.is_error():
        raise ConfigError(f"no text can match it ({trial.get_error().splitlines()[0][:200]})")
    return matcher
