"""What the model wrote, read from token ids. Every workflow and the rewards use this, so that they see the same."""

from typing import NamedTuple

from realsys.chat.template import ChatTemplate
from realsys.chat.thoughts import open_tag, tag_ids
from realsys.clients.messages import LLMResponse
from realsys.config import Sampling
from realsys.rollout.episode import Sample

_TAIL_TOKENS = 256  # how much of a prompt's end is searched for an open thought


class ReplyText(NamedTuple):
    text: str  # with special tags and the stop string, and without the turn's end token
    end_token: int | None = None
    stop: str = ""  # the stop string, or the text of the token from `stop_token_ids`, that ended the reply
    after_stop: str = ""  # the rest of the token that completed the stop string


def read_reply(template: ChatTemplate, response: LLMResponse, gconfig: Sampling) -> ReplyText:
    ids = response.output_tokens
    if ids and ids[-1] in template.end_ids:
        return ReplyText(template.written(ids[:-1]), ids[-1])
    text = template.written(ids)
    if not ids or response.stop_reason != "stop":
        return ReplyText(text)
    if ids[-1] in gconfig.stop_token_ids:
        return ReplyText(text, stop=template.written(ids[-1:]))
    if stops := [(text.rfind(stop), stop) for stop in gconfig.stop if stop in text]:
        # A stop string may also occur earlier, within `min_new_tokens`.
        before_last = len(template.written(ids[:-1]).rstrip("\ufffd"))
        start, stop = min([each for each in stops if each[0] + len(each[1]) > before_last] or stops)
        return ReplyText(text, stop=stop, after_stop=text[start + len(stop) :])
    if ids[-1] in template.special_ids:  # the server's own end token; a RolloutEngine can't read the model's configs
        return ReplyText(template.written(ids[:-1]), ids[-1])
    return ReplyText(text)


def last_turn(sample: Sample) -> tuple[list[int], list[int]]:
    """The ids just before the sample's last sampled run, and that run's ids."""
    end = len(sample.loss_mask)
    while end and not sample.loss_mask[end - 1]:
        end -= 1
    start = end
    while start and sample.loss_mask[start - 1]:
        start -= 1
    return sample.prompt_ids[-_TAIL_TOKENS:] + sample.output_ids[:start], sample.output_ids[start:end]


def opening_of(template: ChatTemplate, prompt_ids: list[int]) -> str:
    """The parser's `opening`, for a prompt of which only the ids are known."""
    ids, decode = prompt_ids[-_TAIL_TOKENS:], template.tokenizer.decode
    # Look only after the template's last special token: a tag in the user's message opens no thought.
    headers = template.special_ids - tag_ids(template.tokenizer, template.special_ids.intersection(ids))
    start = max((place + 1 for place, token in enumerate(ids) if token in headers), default=0)
    return open_tag(decode(ids[start:])) or template.opening(decode(ids))
