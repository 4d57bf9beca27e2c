"""The real `openai` and `anthropic` packages against the chat routes, on an engine whose tokens the test chooses."""

import contextlib
import json

import anthropic
import openai
import pytest
import transformers

from support.chat import tagging_tokenizer
from support.serving import Served, byte_model

USER = [{"role": "user", "content": "Go."}]
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": ADD}]
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
OSS_THOUGHT = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>"
REPLIES = {
    "qwen3_5_think": [f"Hmm.\n</think>\n\n{XML_CALL.format(42)}<|im_end|>", "Hmm.\n</think>\n\n43<|im_end|>"],
    "gptoss": [
        OSS_THOUGHT + 'commentary to=functions.add <|constrain|>json<|message|>{"a": 42}<|call|>',
        OSS_THOUGHT + "final<|message|>43<|return|>",
    ],
    "mistral_medium_3_5": ['[THINK]Hmm.[/THINK][TOOL_CALLS]add[ARGS]{"a": 42}<eos>', "[THINK]Hmm.[/THINK]43<eos>"],
}


@contextlib.contextmanager
def serving(template, **options):
    """Yields the tokenizer, and a function that sets the model's reply and returns a client."""
    tokenizer, config, script = tagging_tokenizer(template), byte_model().config, []
    config.vocab_size, config.max_position_embeddings, config.eos_token_id = len(tokenizer), 4096, None
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with (
        Served(model, tokenizer, **options) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client,
    ):
        extend = served.engine._extend

        def scripted(sequence, drawn, row, version):
            drawn.tokens[row] = script[len(sequence.output)]
            extend(sequence, drawn, row, version)

        def saying(text):
            script[:] = tokenizer.encode(text)
            return client

        served.engine._extend = scripted
        yield tokenizer, saying


def both_ways(client, messages=USER, **options):
    """The message of a whole response, once a stream has given the same."""

    def parts(choice):
        calls = [(x.function.name, x.function.arguments) for x in choice.message.tool_calls or ()]
        thoughts = [getattr(choice.message, key, None) for key in ("reasoning_content", "reasoning")]
        return choice.message.content or "", thoughts, calls, choice.finish_reason

    (whole,) = client.chat.completions.create(model="m", messages=messages, **options).choices
    with client.chat.completions.stream(model="m", messages=messages, **options) as stream:
        assert parts(stream.until_done().current_completion_snapshot.choices[0]) == parts(whole)
    return whole.message


@pytest.mark.parametrize("template", REPLIES)
def test_thoughts_and_calls_in_the_models_own_format(template):
    calling, answering = REPLIES[template]
    with serving(template) as (tokenizer, saying):
        first = both_ways(saying(calling), tools=TOOLS, prompt_cache_retention="24h")
        (asked,) = first.tool_calls
        assert (first.content, first.reasoning, json.loads(asked.function.arguments)) == (None, "Hmm.", {"a": 42})
        history = [*USER, first, {"role": "tool", "tool_call_id": asked.id, "content": "result43"}]
        options = {"model": "m", "tools": TOOLS, "extra_body": {"return_token_ids": True}}
        prompt = tokenizer.decode(
            saying(answering).chat.completions.create(messages=history, **options).prompt_token_ids
        )
        assert all(each in prompt for each in ("Adds.", "Hmm.", "42", "result43"))
        plain = both_ways(saying(answering))
        assert (plain.content, plain.reasoning_content) == ("43", "Hmm.")
        response = saying(calling).responses.create(model="m", input="Go.", tools=[{"type": "function", **ADD}])
        assert [item.type for item in response.output] == ["reasoning", "function_call"]


def test_what_a_request_may_ask_of_calls_and_text():
    strict = [{"type": "function", "function": ADD | {"strict": True}}]
    good, bad = XML_CALL.format(1), XML_CALL.format("many")
    options = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    with serving("qwen3_5_think") as (_, saying):
        client = saying(f"{bad}{good}<|im_end|>")
        assert len(both_ways(client, tools=TOOLS, **options).tool_calls) == 2
        (only,) = both_ways(client, tools=strict, parallel_tool_calls=False, **options).tool_calls
        assert only.function.arguments == '{"a": 1}'
        assert both_ways(saying(f"{bad}<|im_end|>"), tools=strict, **options).content == bad
        assert both_ways(saying(f"{good}<|im_end|>"), tools=TOOLS, tool_choice="none", **options).content == good
        drafted = both_ways(saying(f"{good}</think>No.<|im_end|>"), tools=TOOLS)
        assert (drafted.reasoning, drafted.content, drafted.tool_calls) == (good, "No.", None)
        client = saying("</think>a[ARGS]b;c")
        assert both_ways(client, stop=";").content == "a[ARGS]b"
        assert both_ways(client, stop=";", extra_body={"skip_special_tokens": True}).content == "ab"
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            client.responses.create(model="m", input="Go.", previous_response_id="resp_1")
        strict[0]["function"]["parameters"] = {"$ref": "urn:nowhere"}
        with pytest.raises(openai.BadRequestError, match="parameters of add"):
            saying(f"</think>{good}<|im_end|>").chat.completions.create(model="m", messages=USER, tools=strict)


def test_tools_are_refused_if_the_format_does_not_read_the_templates_calls():
    with serving("qwen3", tool_format="gemma4") as (_, saying):
        with pytest.raises(openai.BadRequestError, match="--tool-format does not read"):
            saying("a<|im_end|>").chat.completions.create(model="m", messages=USER, tools=TOOLS)
        assert both_ways(saying("a<|im_end|>")).content == "a"


def test_anthropics_client_gets_thoughts_calls_and_stop_reasons():
    tools = [{"name": "add", "description": "Adds.", "input_schema": ADD["parameters"]}]
    with serving("qwen3_5_think") as (_, saying):
        url = str(saying(REPLIES["qwen3_5_think"][0]).base_url).removesuffix("v1/")
        with anthropic.Anthropic(base_url=url, api_key="none") as client:
            options = {"model": "m", "messages": USER, "tools": tools}
            with client.messages.stream(max_tokens=200, **options) as stream:
                thought, asked = (reply := stream.get_final_message()).content
            assert (thought.thinking, asked.input, reply.stop_reason) == ("Hmm.", {"a": 42}, "tool_use")
            same = saying("</think>a;b<|im_end|>").chat.completions.create(model="m", messages=USER, tools=TOOLS)
            assert client.messages.count_tokens(**options).input_tokens == reply.usage.input_tokens
            assert reply.usage.input_tokens == same.usage.prompt_tokens
            stopped = client.messages.create(max_tokens=200, stop_sequences=[";"], **options)
            assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a", "stop_sequence", ";")
            with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
                client.messages.create(model="other", messages=USER, max_tokens=1)
