"""What training answers and evaluation answers share on their way to the page."""

import json
from collections.abc import Iterator
from typing import Any

from realsys.data.thumbnails import is_thumbnail
from realsys.report.record import Line, is_number
from realsys.report.summary import rounded
from realsys.report.turns import ShownTurn, abridged, digests_of, packed, size_of

OVERHEAD_TOKENS = 30  # an answer's figures take about as many bytes on the page as this many tokens
BYTES_PER_TOKEN = 10  # of a trained token; a thumbnail is counted at this rate
_LEAST_TOKENS = 120  # no conversation is abridged to fewer
_CALL_FAILURES = ("tools/failure_frequency", "tools/malformed_calls", "tools/unknown_calls", "tools/schema_violations")


class Conversations:
    """The conversations of one block of the page. A prompt or an image that several share is stored once."""

    def __init__(self) -> None:
        self._prompts: dict[str, tuple[int, list[ShownTurn]]] = {}
        self.digests: set[str] = set()
        self.tokens = 0

    def add(self, prompt: list[ShownTurn], turns: list[ShownTurn], limit: int | None) -> dict[str, Any]:
        """Returns the conversation as the page gets it. One of over `limit` tokens is abridged."""
        if limit is not None and size_of(prompt) + size_of(turns) > (limit := max(limit, _LEAST_TOKENS)):
            prompt = abridged(prompt, max(limit // 3, limit - size_of(turns)))
            turns = abridged(turns, max(limit // 3, limit - size_of(prompt)))
        if (key := json.dumps(prompt)) not in self._prompts:
            self._prompts[key] = len(self._prompts), prompt
            self.tokens += size_of(prompt)
        self.tokens += size_of(turns) + OVERHEAD_TOKENS
        self.digests |= digests_of(prompt + turns)
        return {"prompt": self._prompts[key][0], "turns": packed(turns)}

    def shared(self, thumbnails: dict[str, str]) -> dict[str, Any]:
        images = {digest: url for digest, url in thumbnails.items() if digest in self.digests}
        return {"prompts": [prompt for _, prompt in self._prompts.values()], "images": images}


def has_whole_extras(line: Line) -> bool:
    """Checks the keys that lines of `rollouts/` and `eval/` have in common, besides the reward."""
    return (
        is_count(line["row"])
        and all(isinstance(line.get(name, ""), str) for name in ("source", "text", "stop_reason"))
        and isinstance(line.get("metrics", {}), dict)
        and has_whole_digests(line)
        and all(map(is_thumbnail, line.get("thumbnails", {}).values()))
    )


def has_whole_digests(line_or_message: Line) -> bool:
    digests = line_or_message.get("image_digests", [])
    return isinstance(digests, list) and all(isinstance(each, str) for each in digests)


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 53  # JavaScript holds no larger integer exactly


def shown_metrics(line: Line) -> dict[str, float | None]:
    return {name: rounded(value) for name, value in line.get("metrics", {}).items() if is_number(value)}


def failures_of(line: Line) -> list[str]:
    """What went wrong in the episode whose last line this is: it `failed`, was `cut` off, or had failed `calls`."""
    metrics = line.get("metrics", {})
    found = {
        "failed": "error" in line,
        "cut": line.get("stop_reason") == "length",
        "calls": any(metrics.get(name) for name in _CALL_FAILURES),
    }
    return [name for name, happened in found.items() if happened]


def is_wanted(step: int, wanted: list[range] | None) -> bool:
    return wanted is None or any(step in each for each in wanted)


def spread(steps: list[int]) -> Iterator[int]:
    """Yield the last step, the first, and then midpoints, so that any prefix of the order covers the run evenly."""
    yield from dict.fromkeys(steps[-1:] + steps[:1])
    gaps = [(0, len(steps) - 1)]
    for low, high in gaps:
        if high - low > 1:
            yield steps[middle := (low + high) // 2]
            gaps += [(low, middle), (middle, high)]
