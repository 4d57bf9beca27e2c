"""From saved tokens back to turns, thoughts, calls and images, and what is kept of answers that don't all fit."""

import base64
import io
import json
import random

import pytest
from PIL import Image

from realsys import Episode, Sample
from realsys.chat.traits import SAMPLE_TOOL
from realsys.data.thumbnails import MAX_EDGE, MAX_PER_GROUP, Thumbnails, is_thumbnail
from realsys.report.answers import collect_answers
from realsys.report.record import Record
from realsys.report.shown import spread
from realsys.report.turns import TurnReader, abridged, size_of
from realsys.report.vocabulary import Vocabulary
from support import vlms
from support.chat import call, tagging_tokenizer
from support.made_up_answers import chat_episode, evaluated, failed_group, saved_lines, trained, write_answers
from support.made_up_runs import step_line

CALL = call(SAMPLE_TOOL["function"]["name"], count=6, text="seven")


def reader_of(folder, tokenizer, **config):
    write_answers(folder, {1: []})
    tokenizer.save_pretrained(folder / "final")
    (folder / "final/config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return TurnReader(Vocabulary(Record(folder)))


def text_of(part, tokenizer):
    return tokenizer.decode(part["ids"]) if "ids" in part else part["text"]


def outline(turns, tokenizer):
    """Each part that a reader sees, as its role, its kind, whether it is trained, and its text."""
    parts = [(turn["role"], part) for turn in turns for part in turn["parts"] if part["kind"] != "markup"]
    return [(role, x["kind"], "ids" in x, x.get("digest") or text_of(x, tokenizer).strip()) for role, x in parts]


@pytest.mark.parametrize("template", ["qwen3", "llama3", "gemma3", "glm4moe", "cohere", "phi3", "mistral_nemo"])
def test_a_conversation_s_tokens_are_split_into_its_turns_and_nothing_is_lost(tmp_path, template):
    tokenizer = tagging_tokenizer(template)
    episode = chat_episode(tokenizer, ["Is it 41?", "Then 42."], {"role": "user", "content": "No."}, system="")
    (line,) = saved_lines([episode])
    prompt, rest = reader_of(tmp_path, tokenizer).of_sample(line)
    assert outline(prompt, tokenizer)[-1] == ("user", "text", False, "What is 6 times 7?")
    assert outline(rest, tokenizer) == [
        ("assistant", "text", True, "Is it 41?<eos>"),
        ("user", "text", False, "No."),
        ("assistant", "text", True, "Then 42.<eos>"),
    ]
    whole = "".join(text_of(part, tokenizer) for turn in prompt + rest for part in turn["parts"])
    assert whole == tokenizer.decode(line["prompt_ids"] + line["output_ids"])


@pytest.mark.parametrize(("template", "opening"), [("qwen3", "<think>"), ("qwen3_thinking_2507", "")])
def test_thoughts_calls_and_results_are_told_apart(tmp_path, template, opening):
    tokenizer = tagging_tokenizer(template)
    replies = [f"{opening}Multiply.</think>Wait. {CALL}", f"{opening}Again.</think><tool_call>{{oops}}</tool_call>"]
    episode = chat_episode(tokenizer, [*replies, f"{opening}Never ending"], {"role": "tool", "content": "42"})
    prompt, rest = reader_of(tmp_path, tokenizer).of_sample(*saved_lines([episode]))
    assert [turn["role"] for turn in prompt] == ["system", "user"]
    result = ("tool", "text", False, "<tool_response>\n42\n</tool_response>")
    assert outline(rest, tokenizer) == [
        ("assistant", "thought", True, f"{opening}Multiply.</think>"),
        ("assistant", "text", True, "Wait."),
        ("assistant", "call", True, f"{CALL}<eos>"),
        result,
        ("assistant", "thought", True, f"{opening}Again.</think>"),
        ("assistant", "malformed", True, "<tool_call>{oops}</tool_call><eos>"),
        result,
        ("assistant", "thought", True, f"{opening}Never ending<eos>"),
    ]


def test_any_reply_keeps_each_token_once_and_abridging_keeps_both_ends(tmp_path):
    tokenizer, draw = tagging_tokenizer("qwen3"), random.Random(0)
    reader = reader_of(tmp_path, tokenizer)
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", " ", "think", "→", "{", "<|im_start|>"]
    for _ in range(150):
        ids = tokenizer.encode("".join(draw.choices(words, k=draw.randint(1, 8))), add_special_tokens=False)
        line = trained(
            "", output_ids=ids, loss_mask=[1] * len(ids), logprobs=[-1.0] * len(ids), versions=[0] * len(ids)
        )
        turns = reader.of_sample(line)[1]
        assert [token for turn in turns for part in turn["parts"] for token in part["ids"]] == ids
        half = draw.randint(1, 20)
        parts = [part for turn in abridged(turns, 2 * half) for part in turn["parts"]]
        kept = [token for part in parts for token in part.get("ids", [("gap", part.get("size"))])]
        assert kept == (ids if len(ids) <= 2 * half else [*ids[:half], ("gap", len(ids) - 2 * half), *ids[-half:]])


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("<S>ii<E><S>iii<E>x", ["a", "b", "x"]),  # two images in a row
        ("<S>ii<E>i<E>x<S>i<E>i", ["a", "x", "b"]),  # two images of two tiles each
        ("iiiix", ["a", "b", "x"]),  # with nothing between them
    ],
)
def test_images_stand_where_their_tokens_did(tmp_path, shown, expected):
    tokenizer = tagging_tokenizer("qwen3")
    image, start, end = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"])
    ids = {"i": image, "S": start, "E": end, "x": tokenizer.convert_tokens_to_ids("x")}
    line = trained("", prompt_ids=[ids[each] for each in shown if each in ids], image_digests=["a", "b"])
    prompt, _ = reader_of(tmp_path, tokenizer, image_token_id=image).of_sample(line)
    assert [text for *_, text in outline(prompt, tokenizer)] == expected


def test_a_group_s_lines_have_each_thumbnail_once_and_only_finite_metrics():
    large, small = vlms.in_base64(Image.new("RGB", (1000, 500), "red")), vlms.in_base64(vlms.picture(8, 8))
    samples = [Sample([1], [2], [1], [0.0], [0], "stop", images=x) for x in ([large], [large, small, "not an image"])]
    first, second = saved_lines([Episode([each], 1.0, {"turns": 2, "odd": float("nan")}) for each in samples])
    assert first["metrics"] == {"turns": 2} and second["image_digests"][0] == first["image_digests"][0]
    assert [*first["thumbnails"], *second["thumbnails"]] == second["image_digests"][:2]
    (url,) = first["thumbnails"].values()
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert is_thumbnail(url) and picture.size == (MAX_EDGE, MAX_EDGE // 2)
    assert picture.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)
    many = Thumbnails().fields([vlms.in_base64(vlms.picture(2, 2, seed)) for seed in range(MAX_PER_GROUP + 1)])
    assert (len(many["image_digests"]), len(many["thumbnails"])) == (MAX_PER_GROUP + 1, MAX_PER_GROUP)


def test_spreading_takes_each_step_once():
    assert all(sorted(spread(list(range(count)))) == list(range(count)) for count in range(40))


def test_rows_of_one_number_in_two_sources_are_two_groups_and_an_episode_may_have_two_lines(tmp_path):
    lines = [trained("a", source="sums"), trained("bc", source="sums"), trained("d", source="sums", episode=1)]
    found = collect_answers(Record(write_answers(tmp_path, {1: [*lines, trained("e", source="words")]})), 0, None, 1000)
    answers = found.blocks["rollouts-0-1"]["answers"]
    assert [(x["id"], x["group"], x["length"], len(x["samples"])) for x in answers] == [
        ("1", 0, 3, 2),
        ("3", 0, 1, 1),
        ("4", 1, 1, 1),
    ]


@pytest.mark.parametrize(("length", "max_tokens"), [(30, 2000), (3000, 40_000), (3000, 4000)])
def test_a_sample_keeps_the_extremes_however_long_the_answers(tmp_path, length, max_tokens):
    draw, one = random.Random(length), trained("x")
    lines = []
    for number in range(48):
        size = draw.randint(length, 2 * length)
        line = one | {name: one[name] * size for name in ("output_ids", "loss_mask", "logprobs", "versions")}
        lines.append(
            line | {"row": number // 4, "episode": number % 4, "reward": draw.random(), "advantage": draw.random()}
        )
    lines[41] |= {"stop_reason": "length"}
    lines[42] |= {"metrics": {"tools/failure_frequency": 0.5}}
    lines[47] |= {"source": "rare"}
    run = write_answers(tmp_path, {1: lines}, failures={1: [failed_group(99, "it broke", episodes=3)]})
    block = collect_answers(Record(run), 0, None, max_tokens).blocks["rollouts-0-1"]
    keys = [lambda x: x["reward"], lambda x: x["advantage"], lambda x: len(x["output_ids"])]
    extremes = {str(lines.index(extreme(lines, key=key)) + 1) for key in keys for extreme in (min, max)}
    assert extremes | {"42", "43", "48", "f1"} <= {each["id"] for each in block["answers"]}
    assert block["totals"] == {"all": 51, "source train": 50, "source rare": 1, "cut": 1, "calls": 1, "failed": 3}
    tokens = sum(size_of(sample["turns"]) for each in block["answers"] for sample in each["samples"])
    assert block["is_sample"] and max_tokens / 3 < tokens <= max_tokens


def test_the_steps_with_the_lowest_reward_and_the_longest_answer_are_among_the_few_that_fit(tmp_path):
    metrics = [step_line(step) for step in range(1, 201)]
    metrics[36]["reward"], metrics[122]["completions/max_length"] = 0.1, 99
    run = write_answers(tmp_path, {step: [trained("x" * 60)] for step in range(1, 201)}, metrics=metrics)
    steps = collect_answers(Record(run), 0, None, 600).index["rollouts"]["steps"]
    assert {1, 37, 123, 200} <= set(steps) and len(steps) < 10


def test_of_a_large_evaluation_all_scores_are_kept_and_the_texts_of_what_changed(tmp_path):
    def score(step, row):
        return {(9, 280): 0.0, (0, 290): 0.0, (9, 299): "it broke"}.get((step, row), float(row % 2 == 0))

    evaluations = {step: [evaluated(row, score(step, row), "x" * 400) for row in range(300)] for step in (0, 5, 9)}
    blocks = collect_answers(Record(write_answers(tmp_path, evaluations=evaluations)), 0, None, 2000).blocks
    scores, texts = blocks["evaluations-0-scores0"]["scores"], blocks["evaluations-0-texts0"]["answers"]
    assert len(scores) == 300 and scores[280] == [[1], [1], [0]] and scores[299] == [[0], [0], ["failed"]]
    assert all({0, 9} <= texts[row].keys() for row in (280, 290, 299)) and len(texts) < 30
