"""The server's chat routes, OpenAI's and Anthropic's, with thoughts, tools and inline images."""

import asyncio
import collections
import functools
from typing import Any

from aiohttp import web

from realsys.chat.messages import Message
from realsys.errors import ConfigError
from realsys.serving.api import anthropic, openai_responses
from realsys.serving.api.answers import Answer, finish, prepare
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler, read_body
from realsys.serving.api.openai import check_model, common_choice, respond
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.openai_chat import ChatTurn, Choice, chat_choices, with_allowed_calls
from realsys.serving.api.prompts import RequestPrompt, naming
from realsys.serving.api.vllm_tokens import rendered


class _Chat:
    """One request: its prompt, and a parser for each of its answers."""

    def __init__(self, frontend: Frontend, body: ChatBody) -> None:
        self._body, template = body, frontend.preparer.template
        options = {"add_generation_prompt": not body.continue_final_message, "continue_final_message": False}
        if body.callable:
            try:
                template.check_tools()
            except ConfigError as error:
                raise ConfigError(f"tools: {error}".replace("data.tool_format", "--tool-format")) from None
        with naming("messages"):
            text, images, opening = template.render(body.chat_messages, body.schemas, options | body.template_options)
        self.prompt = RequestPrompt(
            text, body, "messages", tuple(images), "messages", False, top_logprobs=body.top_logprobs
        )
        self.prompt.skipped_ids = template.silent_ids  # the parser needs the tags that are special tokens
        asks_to_skip = "skip_special_tokens" in body.model_fields_set and body.skip_special_tokens
        self._hidden = frontend.tokenizer.convert_ids_to_tokens([*frontend.special_ids]) if asks_to_skip else []
        make_parser = functools.partial(template.parser, body.callable, "" if body.is_guided else opening)
        self._parsers = collections.defaultdict(make_parser, {0: make_parser()})

    def new_part(self, answer: Answer) -> Message:
        """What the answer has added to its message since the last call. Tool calls come at the end."""
        parser, text = self._parsers[answer.index], answer.unsent(answer.text())
        if answer.finish:
            parsed = parser.finish(text, cut_off=answer.finish != "stop")
            thoughts, content = parser.unstreamed()
            message = parsed.message() | {"content": content, "reasoning_content": thoughts}
            message, _ = with_allowed_calls(self._body, message, parsed.calls)
        else:
            thoughts, content = parser.feed(text)
            message = {"content": content, "reasoning_content": thoughts}
        for token in self._hidden:
            message["content"] = message["content"].replace(token, "")
        return message

    def turn(self, answer: Answer) -> ChatTurn:
        """A finished answer, of which no part has been taken."""
        stop = matched if isinstance(matched := answer.sequence.matched, str) else ""
        return ChatTurn(self.new_part(answer), str(answer.finish), len(answer.sequence.prompt), answer.end, stop)


def routes(frontend: Frontend) -> dict[str, Handler]:
    async def complete(request: web.Request) -> Any:
        body = await read_body(request, ChatBody)
        chat = await asyncio.to_thread(_Chat, frontend, body)

        def choices(answer: Answer) -> list[Choice]:
            choice = common_choice(frontend, body, answer)
            if body.logprobs:
                choice["logprobs"] = {"content": [entry(body, answer, at) for at in range(answer.start, answer.end)]}
            return chat_choices(body, choice, chat.new_part(answer), is_first=not answer.start)

        return await respond(request, frontend, body, [chat.prompt], "chat.completion", choices)

    def entry(body: ChatBody, answer: Answer, place: int) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            name = body.token_name(frontend.tokenizer, token)
            return {"token": name, "logprob": logprob, "bytes": list(frontend.tokenizer.decode([token]).encode())}

        best = [described(*each) for each in answer.ranked(place)[: body.top_logprobs]]
        return described(answer.sequence.output[place], answer.sequence.logprobs[place]) | {"top_logprobs": best}

    async def prepared(body: ChatBody) -> tuple[_Chat, list[Answer]]:
        check_model(frontend, body.model)
        chat = await asyncio.to_thread(_Chat, frontend, body)
        return chat, await prepare(frontend, [chat.prompt])

    async def turns(body: ChatBody) -> list[ChatTurn]:
        chat, answers = await prepared(body)
        await finish(frontend, answers, may_abort=False)
        return [chat.turn(answer) for answer in answers]

    async def count(body: ChatBody) -> int:
        _, answers = await prepared(body)
        return len(answers[0].sequence.prompt)

    async def render(request: web.Request) -> dict[str, Any]:
        _, answers = await prepared(await read_body(request, ChatBody))
        return rendered(frontend, answers[0])

    return {
        "POST /v1/chat/completions": complete,
        "POST /v1/chat/completions/render": render,
        "POST /v1/responses": functools.partial(openai_responses.respond, ask=turns),
        "POST /v1/messages": functools.partial(anthropic.respond, ask=turns),
        "POST /v1/messages/count_tokens": functools.partial(anthropic.count_tokens, count=count),
    }
