"""OpenAI's request bodies. This module imports no torch, so a rollout worker can parse its agents' requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from realsys.chat.messages import Message, Tool, call_schema
from realsys.serving.api.http import Body, LenientBody
from realsys.serving.api.settings import Many, SamplingParams, StrictWhole, TopLogprobs


class _StreamOptions(LenientBody):
    include_usage: bool = False


class _Schema(LenientBody):
    content: dict[str, Any] = Field(alias="schema")


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Structured(Body):
    UNSUPPORTED = ("choice", "grammar", "structural_tag", "whitespace_pattern", "disable_additional_properties")
    BOOKKEEPING = ("disable_any_whitespace",)  # whitespace is always fixed here

    regex: str | None = None
    json_schema: Any = Field(None, alias="json")
    json_object: bool = False


class OpenAIBody(SamplingParams):
    """What completions and chat have in common."""

    UNSUPPORTED: ClassVar[tuple[str, ...]] = (
        "echo",
        "guided_choice",
        "guided_grammar",
        "suffix",
        "use_beam_search",
        "priority",
        "bad_words",
        "allowed_token_ids",
        "store",
    )
    BOOKKEEPING: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format | None = None
    structured_outputs: _Structured | None = None
    request_id: str = ""
    cache_salt: str = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False

    @model_validator(mode="after")
    def _gather_guidance(self) -> Self:
        schemas, regexes = [self.json_schema], [self.regex]
        if structured := self.structured_outputs:
            schemas += [structured.json_schema, {"type": "object"} if structured.json_object else None]
            regexes.append(structured.regex)
        if (form := self.response_format) and form.type != "text":
            if form.type == "json_schema" and not form.json_schema:
                raise ValueError("response_format.json_schema must be given")
            schemas.append(form.json_schema.content if form.json_schema else {"type": "object"})
        if sum(each is not None for each in schemas + regexes) > 1:
            raise ValueError("give only one of response_format, structured_outputs, guided_json and guided_regex")
        self.json_schema, self.regex = (next((x for x in given if x is not None), None) for given in (schemas, regexes))
        return self

    def token_name(self, tokenizer: Any, token: int) -> str:
        return f"token_id:{token}" if self.return_tokens_as_token_ids else tokenizer.decode([token])


class _Url(LenientBody):
    url: str


class _ContentPart(LenientBody):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: _Url = _Url(url="")


class _Invocation(LenientBody):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(LenientBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Invocation


class _Message(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[_ContentPart] = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[_ToolCall] = []
    tool_call_id: str | None = None


class _ToolFunction(LenientBody):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(LenientBody):
    type: Literal["function"]
    function: _ToolFunction


class ChatBody(OpenAIBody):
    UNSUPPORTED = (*OpenAIBody.UNSUPPORTED, "chat_template")
    BOOKKEEPING = (*OpenAIBody.BOOKKEEPING, "prediction")  # a hint for speed

    messages: Annotated[Many[_Message], Field(min_length=1)]
    max_tokens: StrictWhole | None = None
    max_completion_tokens: StrictWhole | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Many[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    @property
    def chat_messages(self) -> list[Message]:
        return [message.model_dump(exclude_defaults=True) for message in self.messages]

    @property
    def schemas(self) -> list[Tool]:
        """The tools as the model is shown them. `strict` is for the server, so it changes no prompt."""
        return [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in self.tools]

    @property
    def template_options(self) -> dict[str, Any]:
        """The chat template's arguments that the request has set."""
        given = self.model_fields_set & {"add_generation_prompt", "continue_final_message", "reasoning_effort"}
        options = self.model_dump(include=given)
        if self.continue_final_message:
            options["add_generation_prompt"] = False
        return options | self.chat_template_kwargs

    @property
    def is_guided(self) -> bool:
        return self.regex is not None or self.json_schema is not None

    @property
    def callable(self) -> list[dict[str, Any]]:
        """The functions that the answer may call."""
        chosen = self.tool_choice
        functions = [tool.function for tool in self.tools if chosen != "none"]
        return [each.model_dump() for each in functions if isinstance(chosen, str) or each.name == chosen.function.name]

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.tool_choice not in ("none", "auto"):
            if not self.callable:
                raise ValueError("tool_choice asks for a call, and no such function is in tools")
            if self.is_guided:
                raise ValueError("tool_choice asks for a call, so it can't go with other guidance")
            self.json_schema = call_schema(self.callable)
        return self
