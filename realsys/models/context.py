"""How many tokens a model can take. This reads a text model's config as a dict, so it needs no transformers."""

from typing import Any, NamedTuple

from realsys.errors import ConfigError

_UNDECLARED = 4096  # the default context of a model that declares none


class ContextRange(NamedTuple):
    default: int
    limit: int | None = None  # the most that `max_context` may ask for

    def choose(self, max_context: int | None, key: str = "server.max_context") -> int:
        """`key` is how the user spells `max_context`."""
        if self.limit and max_context and max_context > self.limit:
            raise ConfigError(
                f"{key} is {max_context:,}, but the model's context ends at {self.limit:,} tokens; lower it, or leave "
                "it out. YaRN in the model's config.json extends a context. LongRoPE's ends at its original length"
            )
        return max_context or self.default


def context_range(settings: dict[str, Any]) -> ContextRange:
    """The limit is the longest sequence in which no token's rotary angles depend on the tokens after it.

    Past its original context, LongRoPE changes the angles of all tokens, and so does dynamic RoPE past
    `max_position_embeddings`. A sampler can't know that an answer will grow so long, so the context ends there.
    """
    declared = settings.get("max_position_embeddings") or settings.get("n_positions")
    if not declared:
        return ContextRange(_UNDECLARED)
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    ends, stretched = [], [declared]
    for each in by_layer_type or [rope]:
        kind = each.get("rope_type") or each.get("type")
        original = settings.get("original_max_position_embeddings") or each.get("original_max_position_embeddings")
        if kind == "longrope" or "long_factor" in each:
            ends.append(min(original or declared, declared))
        elif kind == "dynamic":
            ends.append(declared)
        elif kind == "yarn":  # model cards say to add YaRN to config.json, and leave max_position_embeddings alone
            stretched.append(int((each.get("factor") or 1) * (original or declared)))
    limit = min(ends, default=max(stretched))
    return ContextRange(min(declared, limit), limit)
