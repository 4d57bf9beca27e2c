"""Records the truncation, penalties and guidance that each token was sampled with, so that the loss can apply them."""

import collections
from collections.abc import Iterator

from realsys.clients.messages import LLMResponse
from realsys.config import Sampling
from realsys.errors import ConfigError
from realsys.protocol import ShapedSpan


def shaped_spans(
    ids: list[int], logprobs: list[float], loss_mask: list[int], answers: list[tuple[Sampling, LLMResponse]]
) -> Iterator[ShapedSpan]:
    """The spans of one sample. `answers` are all the responses of its episode.

    A workflow may have joined, cut or masked the responses, so they are matched by ids and log-probabilities.
    """
    if not any(sampling.is_shaped for sampling, _ in answers):
        return
    places = collections.defaultdict(list)
    for number, (_, response) in enumerate(answers):
        for offset, token in enumerate(zip(response.output_tokens, response.output_logprobs, strict=True)):
            places[token].append((offset, number))
    for same in places.values():
        same.sort()

    def match(start: int, offset: int, response: LLMResponse) -> int:
        """How many tokens of the sample, from `start`, match those of `response`, from `offset`."""
        length, most = 0, min(len(ids) - start, len(response.output_tokens) - offset)
        while length < most and loss_mask[start + length]:
            theirs = response.output_tokens[offset + length], response.output_logprobs[offset + length]
            if theirs != (ids[start + length], logprobs[start + length]):
                break
            length += 1
        return length

    start = 0
    while start < len(ids):
        if not loss_mask[start]:
            start += 1
            continue
        if not (candidates := places.get((ids[start], logprobs[start]))):
            raise ConfigError(
                f"output token {start} of a sample has a loss, but this episode's engine.agenerate did not return it "
                "with that log-probability. With top-p, top-k, min-p, penalties or guidance, the loss needs to know "
                "how each token was sampled: keep the response's values, or set its loss_mask to 0"
            )
        length = 0
        for place, number in candidates:  # ties go to the match nearest to a response's start
            if len(answers[number][1].output_tokens) - place <= length:
                continue  # it can't beat the best match. Skipping keeps this linear for repetitive responses
            if (found := match(start, place, answers[number][1])) > length:
                length, offset, (sampling, response) = found, place, answers[number]
            if start + length == len(ids) or not loss_mask[start + length]:
                break
        if sampling.is_shaped:
            yield ShapedSpan(
                start=start,
                length=length,
                earlier=response.output_tokens[:offset],
                sampling=sampling.model_dump(mode="json", exclude_defaults=True),
                masks=response.sampling_mask[offset : offset + length],
            )
        start += length
