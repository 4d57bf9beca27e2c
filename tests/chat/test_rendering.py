import asyncio
import json

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import processors

import realsys
from realsys.chat.template import ChatTemplate
from realsys.config import DataConfig
from realsys.data.checks import check_columns
from realsys.data.dataset import Dataset
from realsys.data.prompts import Prompts
from realsys.data.rows import BadRow
from realsys.errors import ConfigError
from realsys.models.tokenizer import end_tokens, load_tokenizer
from realsys.rollout.workflows.multi_turn import MultiTurn
from realsys.rollout.workflows.single_turn import SingleTurn
from support.chat import Scripted, assert_exact, call, merging_tokenizer, tagging_tokenizer, whole_text

USER = {"role": "user", "content": "Go."}


class Once:
    def step(self, text):
        return "", float("lookup" in text), True


def tool(key):
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "A key."}}}
    return {
        "type": "function",
        "function": {"name": "lookup", "description": "Finds a fact.", "parameters": parameters},
    }


def exchange(*arguments):
    functions = [{"name": "lookup", "arguments": each} for each in arguments]
    calls = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": each["id"], "content": f"fact{n}"} for n, each in enumerate(calls)]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def first_prompt(workflow, row, tokenizer, **data):
    engine = Scripted(call("lookup"), tokenizer=tokenizer, data=data)
    episode = asyncio.run(workflow.arun_episode(engine, row))
    assert episode.reward in (None, 1)  # the environment gets a call to the row's tool
    return engine.requests[0].input_ids


def both_prompts(row, tokenizer, **data):
    """The text of a row's prompt, which must be the same in a single turn and in several."""
    workflows = (SingleTurn(), MultiTurn(environment=f"{__name__}:Once"))
    single, multi = (first_prompt(workflow, row, tokenizer, **data) for workflow in workflows)
    assert single == multi
    return tokenizer.decode(single)


@pytest.mark.parametrize("form", ["objects", "text", "parquet"])
def test_a_row_with_tools_and_calls_gives_the_templates_ids_however_it_was_saved(form, tmp_path):
    tokenizer, dump = tagging_tokenizer("qwen2_5"), json.dumps if form == "text" else lambda value: value
    cases = [("city", "Oslo"), ("year", 1999)]
    rows = [
        {"tools": dump([tool(key)]), "prompt": [USER | {"role": "developer"}, USER, *exchange(dump({key: value}))]}
        for key, value in cases
    ]
    path = tmp_path / ("rows.parquet" if form == "parquet" else "rows.jsonl")
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for index, (key, value) in enumerate(cases):
        messages = [USER | {"role": "system"}, USER, *exchange({key: value})]
        expected = tokenizer.apply_chat_template(messages, [tool(key)], add_generation_prompt=True, tokenize=False)
        assert both_prompts(Dataset(str(path))[index], tokenizer) == expected


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "qwen3_5_think"])
def test_schemas_and_calls_give_one_prompt_in_each_form_that_datasets_have(template):
    tokenizer, schema, (asked, result) = tagging_tokenizer(template), tool("city"), exchange({"city": "Oslo"})
    prompts, bare = Prompts(tokenizer, DataConfig(train="")), schema["function"]

    def text(tools, calls=asked["tool_calls"]):
        messages = [USER, asked | {"tool_calls": calls}, result]
        return tokenizer.decode(prompts.encode({"prompt": messages, "tools": tools}))

    assert "Finds a fact." in (expected := text([schema]))
    for tools in ([bare], [{"type": "function"} | bare], schema, json.dumps(bare), json.dumps([json.dumps(schema)])):
        assert text(tools) == expected
    assert text([schema], [*map(json.dumps, asked["tool_calls"])]) == expected
    assert text([schema], "[]") == text([schema], [])
    renamed = {"input_schema" if key == "parameters" else key: value for key, value in bare.items()}
    assert text([bare | {"parameters": json.dumps(bare["parameters"])}]) == text([renamed]) == expected
    (call,) = asked["tool_calls"]
    assert text([schema], [{"id": call["id"], "name": call["function"]["name"], "args": {"city": "Oslo"}}]) == expected
    numbers = ({"prompt": [USER, asked, result | {"content": each}], "tools": [schema]} for each in (4.5, "4.5"))
    assert prompts.encode(next(numbers)) == prompts.encode(next(numbers))
    assert text({"hammer": 2}) == text(None) != expected


def test_a_tool_needs_only_a_name():
    schema = {"type": "function", "function": {"name": "lookup"}}
    for name in ("gptoss", "gemma4", "cohere2", "qwen3_coder"):
        assert "lookup" in ChatTemplate(tagging_tokenizer(name)).render([USER], [schema]).text, name
    assert json.dumps(schema) in ChatTemplate(tagging_tokenizer("qwen3")).render([USER], [schema]).text


def test_a_later_row_whose_arguments_the_template_refuses_is_named_before_training(tmp_path):
    rows = [{"prompt": [USER, *exchange(arguments)]} for arguments in ('{"a": 1}', '{"a": ')]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(ConfigError, match=r"(?s)1 of the 2.*line 2.*refuses the messages"):
        Prompts(tagging_tokenizer("qwen3_5_think"), DataConfig(train="")).too_long(Dataset(str(path)), 99_999)


def test_a_tools_column_is_checked_counted_and_can_be_turned_off(tmp_path):
    tokenizer, path = tagging_tokenizer("qwen2_5"), tmp_path / "rows.jsonl"
    columns = [["hammer"], [tool("a" * 999)], [{"weight": 1}], "[{oops"]
    path.write_text("".join(json.dumps({"prompt": "a", "tools": each}) + "\n" for each in columns))
    with pytest.raises(ConfigError, match=r"(?s)2 of the 4.*line 3.*'name'.*line 4.*not JSON.*data\.tools_key: false"):
        check_columns(Dataset(str(path)), DataConfig(train=""), [], False)
    assert Prompts(tokenizer, DataConfig(train="", tools_key=False)).too_long(Dataset(str(path)), 999) == []
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    assert Prompts(tokenizer, DataConfig(train="")).too_long(Dataset(str(path)), 999) == [1]


@pytest.mark.parametrize(
    "template",
    ["gemma", "gemma3", "cohere", "deepseekv3", "deepseekv3_v3", "gemma4", "gptoss", "llama3_1", "olmo3_think", "lfm2"],
)
def test_earlier_calls_and_results_are_all_shown_whatever_the_template_supports(template):
    lone = [{"role": "assistant", "content": "<tool_call>{"}, {"role": "tool", "content": "fact2"}]
    messages = [USER | {"role": "system"}, USER, *exchange('{"city": "Oslo"}', {"city": "Rome"}), *lone]
    text = ChatTemplate(tagging_tokenizer(template)).render(messages, [tool("city")]).text
    assert [text.count(each) for each in ("Finds a fact.", "Oslo", "Rome", "fact0", "fact1", "fact2")] == [1] * 6
    assert text.count("Go.") == 2


def test_phi_4_mini_gets_its_tools_where_its_template_takes_them():
    text = ChatTemplate(tagging_tokenizer("phi4_mini")).render([USER], [tool("a")]).text
    assert text.startswith(f"<|system|><|tool|>{json.dumps([tool('a')['function']])}<|/tool|><|end|><|user|>Go.")


@pytest.mark.parametrize(
    ("template", "end", "between"),
    [
        ("gptoss", "<|return|>", "<|return|><|start|>user"),
        ("llama3_1", "<|eom_id|>", "<|eom_id|><|start_header_id|>user"),
        ("qwen3", "<eos>", "<eos>\n<|im_start|>user"),
        ("glm5", "<|user|>", "<|user|>Go."),
        ("glm5", "<eos>", "<eos><|user|>Go."),  # GLM's end token is the next turn's header
        ("cohere2", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|><|START_OF"),
    ],
)
def test_a_turn_has_one_end_token(template, end, between):
    tokenizer = tagging_tokenizer(template)
    engine = Scripted(tokenizer.encode(f"Hi{end}"), "Bye", tokenizer=tokenizer)

    async def chat():
        first = await conversation.reply([USER])
        await conversation.reply([USER, first.message, USER])
        return first.text

    conversation = realsys.Conversation(engine)
    assert asyncio.run(chat()) == "Hi"
    assert_exact(engine, episode := conversation.episode())
    assert f"Hi{between}" in whole_text(engine, *episode.samples)


def test_a_prefilled_turn_goes_on_under_a_template_that_wants_roles_to_alternate():
    engine = Scripted(" 4", "Yes", tokenizer=tagging_tokenizer("gemma3"))
    conversation, messages = (
        realsys.Conversation(engine),
        [USER, {"role": "assistant", "content": "It is<end_of_turn>"}],
    )
    first = asyncio.run(conversation.reply(messages))
    asyncio.run(conversation.reply([*messages, first.message, USER]))
    assert "model\nIt is 4<eos>\n<start_of_turn>user\nGo." in whole_text(engine, *conversation.episode().samples)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("saved_begin", ["<bos>", ""])
def test_a_row_that_is_templated_already_has_each_special_token_once(chat, saved_begin):
    tokenizer = merging_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "additional_special_tokens": ["<user>"]})
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    both = [("<bos>", tokenizer.bos_token_id), ("<end>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A <end>", special_tokens=both)
    text = "<user>Go.<end>\n<assistant>"
    assert both_prompts({"prompt": saved_begin + text}, tokenizer, chat=chat) == f"<bos>{text}"
    if chat:
        assert both_prompts({"prompt": f"{saved_begin}Go."}, tokenizer) == f"<bos>{text}"
        with pytest.raises(BadRow, match=r"been through the chat template, so data\.system_prompt"):
            Prompts(tokenizer, DataConfig(train="", system_prompt="Hi")).encode({"prompt": text})


def test_end_tokens_are_found_wherever_a_model_declares_them(tmp_path):
    tokenizer = tagging_tokenizer("phi3")
    one, two, three = tokenizer.convert_tokens_to_ids(["<|call|>", "<|return|>", "<|eot_id|>"])
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [one]}))
    config = {"model_type": "llama", "eos_token_id": [two, 2], "text_config": {"eos_token_id": three}}  # 2 is a letter
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = tokenizer.convert_ids_to_tokens(list(end_tokens(str(tmp_path))))
    assert set(found) == {"<|call|>", "<|return|>", "<|eot_id|>", "<eos>", "<|end|>"}


def test_a_mistral_folder_keeps_its_chat_template_where_mistral_common_is_installed(tmp_path, monkeypatch):
    from transformers.models.auto import tokenization_auto as auto

    tagging_tokenizer("mistral_large_4").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "tekken.json").write_text("{}")
    # What transformers sees where that package is installed. Its backend then can't be imported here.
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    with pytest.raises((ImportError, NameError)):
        auto.AutoTokenizer.from_pretrained(tmp_path)
    assert ChatTemplate(load_tokenizer(str(tmp_path))).render([USER]).text.endswith("[INST]Go.[/INST]")


NUMBERING = "{% for m in messages %}{{ loop.index }} {{ m.role }} {{ m.content }}<eos>{% endfor %}"


@pytest.mark.parametrize("template", ["deepseekv3_v2", NUMBERING], ids=["deepseek", "numbering"])
def test_a_turn_renders_only_recent_messages_unless_the_template_numbers_them(template, monkeypatch):
    chat, sizes = ChatTemplate(tokenizer := tagging_tokenizer(template)), []
    messages = [USER, *[{"role": "assistant", "content": "Hi"}, USER, *exchange({"a": "b"})] * 20]
    whole, apply = chat.render(messages).text, tokenizer.apply_chat_template
    chat.bridge(messages, len(messages) - 2, None)
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda x, **how: sizes.append(len(x)) or apply(x, **how))
    text = chat.bridge(messages, len(messages) - 2, None).text
    assert "fact0" in text
    assert whole.endswith(text)
    assert sizes == [len(messages) if template == NUMBERING else 7]
