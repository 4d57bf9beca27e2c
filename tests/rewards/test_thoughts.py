"""Built-in rewards judge what follows a model's thoughts."""

import re
import runpy
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from realsys.chat.template import ChatTemplate
from realsys.chat.thoughts import TAGS
from realsys.rewards.builtin import ExactMatch, Math, Regex
from realsys.rollout.episode import Episode, Sample
from realsys.rollout.scoring import _last_turn
from support.chat import tagging_tokenizer

ROOT = Path(__file__).parents[2]
SPECIAL = ["<s>", "<|end|>", "<|channel|>", "<|message|>", "[THINK]", "[/THINK]"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><s>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize("reward", [Math(), ExactMatch(), ExactMatch(pattern=r"(\d+)"), Regex("12")])
def test_in_every_form_only_the_answer_counts(reward):
    for opens, closes in TAGS.items():
        replies = [
            f"{opens}13{closes}\n12",
            f"13{closes}12",
            f"{opens}12{closes}13",
            f"{opens}12",
            f"{closes}12{opens}",
        ]
        assert [reward(reply, {"answer": 12}) for reply in replies] == [1, 1, 0, 0, 0], opens
    assert reward("<think>No </thought> 12", {"answer": 12}) == 0


def test_a_pattern_about_the_thoughts_sees_them():
    assert [Regex(r"^<think>.*<\/think>\d")(text, {}) for text in ("<think>a</think>1", "1")] == [1, 0]
    assert Regex(r"^\d+$")("<think>a</think>\n\n1", {}) == 1


@pytest.mark.parametrize(
    ("prompt", "turns", "reward"),
    [
        ("<s>user q<|end|><s>assistant\n<think>\n", ["12"], 0),
        ("<s>user q<|end|><s>assistant\n<think>\n", ["13</think>12<|end|>"], 1),
        ("<s>assistant\n<think>\nLet me see:", ["12"], 0),
        ("Assistant: <think>", ["12"], 0),
        ("<s>assistant\n<think>\n\n</think>\n\n", ["12"], 1),
        ("<s>user Begin with\n<think>\n<|end|><s>assistant\n", ["12"], 1),
        ("You may use <think> tags.\nA:", ["12"], 1),
        ("q", ["[THINK]12"], 0),
        ("q", ["[THINK]3[/THINK]12<|end|>"], 1),
        ("<s>assistant", [f"{ANALYSIS}12"], 0),
        ("<s>assistant", [f"{ANALYSIS}\\boxed{{3}}{FINAL}12<|end|>"], 1),
        ("<s>assistant<think>", ["a</think>b<|end|>", "<s>tool<|end|><s>assistant<think>", "12"], 0),
        ("<s>assistant<think>", ["a</think>b<|end|>", "<s>tool<|end|><s>assistant", "12"], 1),
    ],
)
def test_thinking_tags_are_found_in_the_token_ids(prompt, turns, reward):
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    pieces = [tokenizer.encode(turn) for turn in turns]
    ids = [token for piece in pieces for token in piece]
    mask = [1 - n % 2 for n, piece in enumerate(pieces) for _ in piece]
    text = tokenizer.decode(pieces[-1], skip_special_tokens=True)  # as a user's workflow may
    episode = Episode([Sample(tokenizer.encode(prompt), ids, mask, [], [], "stop", text)])
    assert Math().score(_last_turn(episode, ChatTemplate(tokenizer))[1], {"answer": 12}) == reward


OWN = {"fields": {"thinking": {"open": "<plan>", "close": "</plan>"}}}


@pytest.mark.parametrize(
    ("name", "setting", "opens", "closes"),
    [
        ("gptoss", None, ANALYSIS, "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gemma4", None, "<|channel>thought\n", "<channel|>"),
        ("mistral_medium_3_5", None, "[THINK]", "[/THINK]"),
        ("qwen3", None, "<think>", "</think>"),
        ("inkling", None, "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
        ("muse_spark", None, " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("qwen3", OWN, "<plan>", "</plan>"),
    ],
)
def test_thoughts_are_ignored_in_each_models_own_format(name, setting, opens, closes):
    template = ChatTemplate(tokenizer := tagging_tokenizer(name), tool_format=setting)

    def score(reward, text):
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        episode = Episode([Sample([5], ids, [1] * len(ids), [], [], "stop", template.written(ids))])
        whole, answer, tags = _last_turn(episode, template)
        return reward.score(whole if reward.sees_thoughts(tags) else answer, {"answer": 12})

    for reward in (ExactMatch(), Regex("12")):
        assert [score(reward, x) for x in (f"{opens}13{closes}12", f"{opens}12{closes}13", f"{opens}12")] == [1, 0, 0]
    assert score(Regex(f"{re.escape(opens)}.+{re.escape(closes)}12$"), f"{opens}13{closes}12") == 1


def test_the_examples_and_the_starter_take_only_equal_numbers_after_the_thoughts():
    right = ["57", "20 + 37 = 57.", "It is 57.0", "<think>3</think>57", "60-57"]
    wrong = ["-57", "3.57", "1,057", "157", "<think>57", "<think>57</think>No idea", ""]
    texts, expected = right + wrong, [True] * len(right) + [False] * len(wrong)
    answer = [57] * len(texts)
    correct = runpy.run_path(str(ROOT / "realsys/starter/rewards.py"))["correct"]
    assert [reward == 1 for reward in correct(texts, answer, ["stop"] * len(texts))] == expected
    assert runpy.run_path(str(ROOT / "examples/sums/rewards.py"))["right"](texts, answer) == expected
    chats = [[{"content": text}] for text in texts]
    assert runpy.run_path(str(ROOT / "examples/calculator/tools.py"))["right"](chats, answer) == expected
    named = runpy.run_path(str(ROOT / "examples/shapes/rewards.py"))["colour_named"]
    assert named(["A Red circle.", "coloured", "red green blue"], ["red"] * 3) == [True, False, False]
