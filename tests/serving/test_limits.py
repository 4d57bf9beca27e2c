"""Large and deep input is refused by name and without the work, and long answers stream in linear time."""

import json
import random
import re
from pathlib import Path

import pytest

from realsys import limits
from realsys.config import DataConfig
from realsys.config.file import load_config
from realsys.data import images
from realsys.data.checks import check_columns
from realsys.data.dataset import Dataset
from realsys.data.prompts import Prompts
from realsys.data.rows import BadRow
from realsys.errors import ConfigError
from realsys.runs.preflight import check_inputs
from realsys.serving.engine.sequence import Sequence
from realsys.serving.text import Detokenizer
from support.serving import byte_tokenizer
from support.tiny import write_task


def measured(monkeypatch, tokenizer, method):
    """The length of each input to the tokenizer's `method`."""
    sizes, plain = [], getattr(type(tokenizer), method)
    monkeypatch.setattr(type(tokenizer), method, lambda self, x, **kw: sizes.append(len(x)) or plain(self, x, **kw))
    return sizes


def test_the_manual_lists_the_limits_that_the_code_has():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \|", page)
    units = {"": 1, "MiB": limits.MIB, "GiB": limits.GIB}
    stated = [int(number.replace(",", "")) * units[unit] for number, unit in rows]
    assert stated == [value for name, value in vars(limits).items() if name.startswith("MAX_")]


def test_a_huge_prompt_is_refused_without_being_tokenised(writer, monkeypatch):
    sizes = measured(monkeypatch, byte_tokenizer(), "encode")
    for size, reason in ((20_000_000, "16 MiB"), (200_000, "context")):
        chat = {"messages": [{"role": "user", "content": "a" * size}]}
        for path, body in (("/generate", {"text": "a" * size}), ("/v1/chat/completions", chat)):
            status, text = writer.refusal(path, body)
            assert status == 400 and reason in text
    assert 0 < sum(sizes) <= 2 * limits.PIECE_CHARACTERS + 100  # a piece of each, and the template's own markers


def test_a_dataset_s_huge_and_deep_rows_are_named(tmp_path, tiny_model, monkeypatch):
    rows = [json.dumps({"prompt": text}) for text in ("a", "a " * 2_000_000, "a " * 10_000_000)]
    rows += ['{"prompt": "a", "x": ' + "[" * depth + "]" * depth + "}" for depth in (99, 100, 100_000)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    with pytest.raises(ConfigError, match=r"(?s)3 of the 6.*row 2.*16 MiB.*row 4\) is nested.*row 5\) is nested"):
        check_columns(Dataset(str(path)), DataConfig(train=""), [], False)
    path.write_text("\n".join(rows[:2]))
    sizes = measured(monkeypatch, tokenizer := byte_tokenizer(), "encode")
    assert Prompts(tokenizer, DataConfig(train="")).too_long(Dataset(str(path)), 1000) == [1]
    assert 0 < sum(sizes) < 2 * limits.PIECE_CHARACTERS
    run = load_config(
        write_task(tmp_path, tiny_model),
        [f"data.train={path}", "data.eval=null", "reward={path: regex, args: {pattern: a}}"],
    )
    assert check_inputs(run).prompt_tokens < 10_000


def test_a_deep_request_is_refused(server):
    for depth in (150, 100_000):
        status, text = server.refusal("/generate", b'{"text": "a", "x": ' + b"[" * depth + b"]" * depth + b"}")
        assert status == 400 and "nested" in text


def test_images_too_large_to_send_are_refused_by_name(tmp_path):
    from PIL import Image

    Image.new("RGB", (2200, 2000)).save(path := str(tmp_path / "half.bmp"))  # 12.6 MiB
    Image.new("RGB", (3000, 3000)).save(large := str(tmp_path / "large.bmp"))  # 25.7 MiB
    images.check_prompt([path])
    for pictures, reason in [([large], "large.bmp"), ([path] * 2, "24 MiB"), ([path] * 17, "17")]:
        with pytest.raises(BadRow, match=reason):
            images.check_prompt(pictures)
    assert limits.MAX_IMAGE_BYTES * 4 / 3 + 4 * limits.MIB < limits.MAX_BODY_BYTES


SELF = {"$ref": "#"}
OBJECT = {"type": "object", "properties": {"a": SELF}}


@pytest.mark.parametrize(
    ("schema", "works"),
    [
        (SELF, False),
        ({"allOf": [{"anyOf": [SELF]}]}, False),
        ({"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"$ref": "#/$defs/x"}}}, False),
        (OBJECT | {"required": ["a"]}, False),
        ({"type": "array", "items": SELF, "minItems": 1}, False),
        (OBJECT, True),
        ({"type": "array", "items": SELF}, True),
        ({"anyOf": [OBJECT | {"required": ["a"]}, {"type": "null"}]}, True),
    ],
)
def test_a_recursive_schema_works_or_is_refused_by_name(writer, tmp_path, schema, works):
    body = {"text": "a", "sampling_params": {"json_schema": json.dumps(schema), "max_new_tokens": 8}}
    if works:
        assert writer.call("/generate", body)["text"][0] in "{[n"
        return
    status, text = writer.refusal("/generate", body)
    assert status == 400 and "json_schema" in text and "$ref" in text
    with pytest.raises(ConfigError, match=r"sampling.json_schema: the \$ref"):
        check_inputs(load_config(write_task(tmp_path, "model", sampling={"json_schema": schema})))


@pytest.mark.parametrize("kind", ["text", "noise", "no text", "special"])
def test_incremental_decoding_matches_full_decoding_at_a_constant_cost(monkeypatch, kind):
    tokenizer, draws = byte_tokenizer(), random.Random(0)
    ids = {
        "text": tokenizer.encode("".join(draws.choices("ab é€😀\n", k=2000))),
        "noise": [draws.randrange(257) for _ in range(2500)],
        "no text": tokenizer.encode("é")[1:] * 2500,
        "special": [0] * 2500,
    }[kind] + tokenizer.encode(".")
    whole, sizes = tokenizer.decode(ids, skip_special_tokens=True), measured(monkeypatch, tokenizer, "decode")
    decoder = Detokenizer(tokenizer, frozenset([0]))
    assert "".join(decoder.add([token]) for token in ids) == whole and max(sizes) < 150


@pytest.mark.slow
def test_streams_are_complete_and_their_size_is_linear(writer, monkeypatch):
    sizes = measured(monkeypatch, byte_tokenizer(), "decode")
    settings = {"ignore_eos": True, "stop": ["never ever"]}
    events = writer.events("/generate", {"text": "a", "sampling_params": settings | {"max_new_tokens": 700}})
    lengths = [len(event["output_ids"]) for event in events]
    assert lengths[-1] == 700 and sum(length > 400 for length in lengths) < 25
    assert all(events[-1]["text"].startswith(event["text"]) for event in events)
    sizes.clear()
    body = {"prompt": "a", "max_tokens": 400, "seed": 1} | settings
    streamed = "".join(event["choices"][0]["text"] for event in writer.events("/v1/completions", body))
    assert sum(sizes) < 400 * 100 and streamed == writer.call("/v1/completions", body)["choices"][0]["text"]


def test_the_search_for_stop_strings_sees_the_end_of_a_continued_answer():
    sequence = Sequence([1, 2, 3, 4], 9, earlier=2, output=[5, 6])
    assert [sequence.last_tokens(count) for count in range(1, 7)] == [sequence.answer[-n:] for n in range(1, 7)]
