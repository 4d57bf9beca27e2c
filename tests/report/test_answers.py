"""The report's training answers and evaluations, in a real browser."""

import json
import math
import shutil

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from realsys.chat.traits import SAMPLE_TOOL
from realsys.data.thumbnails import Thumbnails
from realsys.runs.folder.history import History
from support import vlms
from support.browser import settle
from support.chat import call, tagging_tokenizer
from support.made_up_answers import chat_episode, evaluated, failed_group, saved_lines, trained, write_answers
from support.made_up_runs import step_line, write_lines
from support.run_folders import unpack_format_1
from support.runs import lines, train
from support.tiny import write_task

MARKUP = '</script><img src=x onerror="document.title=1"><!-- &amp; $data'
LISTED, QUESTIONS = "#rollouts .entry .excerpt", "#evaluations .entry .line > :first-child"


def choose(page, label, value):
    Select(page.one(f"[aria-label='{label}']")).select_by_value(value)


def type_in(page, label, text):
    page.one(f"[aria-label='{label}']").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.BACKSPACE, text)


def press(page, selector, start):
    page.all(selector)[[text.startswith(start) for text in page.texts(selector)].index(True)].click()


def image_sizes(page, selector):
    script = """const [selector, done] = arguments, images = [...document.querySelectorAll(selector)];
        Promise.all(images.map((x) => x.decode()))
            .then(() => done(images.map((x) => [x.naturalWidth, x.naturalHeight])))"""
    return page.browser.execute_async_script(script, selector)


def mixed_run(folder):
    first = [trained("early bird", 0.9, 0.1, source="sums"), trained("worm", -2.0, -0.1, episode=1, source="sums")]
    second = [
        trained("good", 1.0, 0.5, source="sums"),
        trained("a very long ramble", 0.0, -0.5, episode=1, source="sums", stop_reason="length"),
        trained("bad Bird call", 0.25, -1.0, source="words", metrics={"tools/failure_frequency": 1.0}),
        trained("ok", 0.75, 1.0, episode=1, source="words"),
    ]
    return write_answers(folder, {1: first, 2: second}, failures={2: [failed_group(0, "Oops: no judge", 2, "words")]})


def test_answers_are_sorted_filtered_and_searched_in_one_step_or_in_all(report, tmp_path):
    page = report(mixed_run(tmp_path / "run"))
    good, ramble, bird, ok, failed = page.texts(LISTED)
    assert (good, failed) == ("good", "Oops: no judge")
    for order, expected in {"reward": [ramble, bird, ok, good], "-advantage": [ok, good, ramble, bird]}.items():
        choose(page, "Order", order)
        assert page.texts(LISTED) == [*expected, failed] and page.texts(".answer .tokens") == expected[:1]
    choose(page, "Order", "-length")
    for kind, expected in {"cut": [ramble], "calls": [bird], "none": [good, ok], "failed": [failed]}.items():
        choose(page, "Failure", kind)
        assert page.texts(LISTED) == expected
    assert page.texts("#rollouts .score") == ["failed"] and "2 episodes failed" in page.texts("#rollouts .detail")[0]
    choose(page, "Failure", "")
    type_in(page, "Most reward", "0.3")
    assert page.texts(LISTED) == [ramble, bird]  # a failed episode has no reward, and so not a low one
    choose(page, "Source", "words")
    assert page.texts(LISTED) == [bird] and page.texts("#rollouts .count") == ["1 of 5 answers match"]
    page.open("#rollouts&rollouts.length_min=4&rollouts.advantage_min=-0.5")
    assert page.texts(LISTED) == [good, ramble]
    page.open().one("[aria-label='Earlier step']").click()
    assert page.texts(LISTED) == ["early bird", "worm"]
    choose(page, "Step", "all")
    type_in(page, "Search the rollouts", "BIRD")
    assert page.texts(LISTED) == ["early bird", bird]
    assert page.browser.execute_script("return CSS.highlights.get('in-rollouts').size") == 1
    page.all("#rollouts .entry")[1].click()
    assert page.open(page.fragment()).texts(".answer .tokens") == [bird] and len(page.all(LISTED)) == 2
    type_in(page, "Search the rollouts", "(")
    assert page.texts("#rollouts .detail") == ["No answer matches."]


def test_tokens_are_inspected_by_pointer_keyboard_and_touch(report, tmp_path):
    line = trained("ab→cd", 0.75, versions=[3, 4, 4, 4, 4, -1, 4], loss_mask=[1, 1, 1, 1, 1, 0, 1])
    line["logprobs"][:2] = math.log(0.25), math.log(0.9)
    page = report(write_answers(tmp_path / "run", {6: [line, trained("another", row=9)]}))
    assert page.texts(".answer .token") == ["a", "b", "", "", "→", "d"] and page.texts(".prompt .words") == [
        "Say something"
    ]
    assert page.texts(".answer .role span") == ["trained", "not trained", "trained"]
    page.at(page.all(".token")[1]).perform()
    assert page.texts(".readout")[0].endswith("probability 0.9, version 4, staleness 1")

    page.open("#rollouts")
    for _ in range(25):
        page.keys(Keys.TAB)
        if page.focused().get_attribute("role") == "listbox":
            break
    page.keys(Keys.DOWN)
    assert page.texts(".answer .tokens") == ["another"]
    page.keys(Keys.HOME, Keys.TAB, Keys.TAB, Keys.SPACE, Keys.TAB, Keys.RIGHT)  # past the link and the check box
    assert page.all(".exact") and page.texts(".readout")[0].endswith("probability 0.25, version 3, staleness 2")
    page.keys(Keys.END, Keys.LEFT)
    assert page.texts(".readout code") == ['"→"']

    page.phone().tap(page.all(".token")[-1])
    assert page.texts(".readout code") == ['"d"']
    page.tap(page.all(".inspector button")[-1])
    assert "probability 0.25" in page.texts(".readout")[0]
    page.tap(page.all("#rollouts .entry")[1])
    assert page.texts(".answer .tokens") == ["another"]


def test_a_conversation_shows_its_parts_and_fits_a_phone(report, tmp_path):
    tokenizer, called = tagging_tokenizer("qwen3"), call(SAMPLE_TOOL["function"]["name"], text="x" * 80)
    replies = [f"<think>Use the tool.</think>{called}", "It is 42." + " Really." * 600]
    episode = chat_episode(tokenizer, replies, {"role": "tool", "content": "42"})
    episode.samples[0].images = [picture := vlms.in_base64(vlms.picture(640, 200))]
    thumbnails, function = Thumbnails(), {"name": "multiply", "arguments": '{"a": 6}'}
    messages = [{"role": "assistant", "content": "<think>Hm.</think>", "tool_calls": [{"function": function}]}]
    messages += [{"role": "tool", "content": "42", "image_digests": thumbnails.digests([picture])}]
    answer = evaluated(0, 1.0, messages=messages, **thumbnails.fields([]))
    run = write_answers(tmp_path / "run", {1: saved_lines([episode])}, {0: [answer], 1: [answer]})
    tokenizer.save_pretrained(run / "final")
    page = report(run).phone()
    assert page.texts("#rollouts .role b") == ["system", "user", "assistant", "tool result", "assistant"]
    assert (
        page.texts("#rollouts .trained .kind") == ["thought", "tool call"] and len(page.all("#rollouts .trained")) == 2
    )
    assert page.texts("#evaluations .part pre") == ["<think>Hm.</think>", 'multiply({"a": 6})'] * 2
    assert image_sizes(page, "#rollouts img") + image_sizes(page, "#evaluations .result img") == [[320, 100]] * 3
    assert "<|im_start|>" not in page.one(".prompt .turn").text + page.one("#rollouts .prompt").text
    assert page.too_wide() == []
    page.tap(page.one("button.gap"))
    assert page.texts(".answer .tokens")[-1] == replies[1] + "<eos>"


def test_a_sample_says_so_with_counts_and_a_long_list_draws_few_entries(report, tmp_path):
    many = [trained(f"n{n}", n / 1000, row=n // 4, episode=n % 4, stop_reason="length") for n in range(1000)]
    page = report(write_answers(tmp_path / "run", {1: many}), "--max-tokens", 10_000)
    count = int(page.texts("#rollouts .count")[0].split()[0])
    assert 100 < count < 400 and f"This is a sample: {count} of 1,000 answers" in page.texts("#rollouts .sampled")[0]
    assert f"cut off ({count} of 1000)" in page.texts("[aria-label=Failure] option") and len(page.all(LISTED)) < 40
    page.open("#rollouts&rollouts.step=1&rollouts.answer=1000")
    assert page.texts("[aria-selected=true] .excerpt") == page.texts(".answer .tokens") == ["n999"]
    page.open("#rollouts&rollouts.step=1&rollouts.answer=900")
    assert "an answer that this report lacks" in page.texts("#rollouts .note")[0] and not page.all(".answer")


def test_a_link_gives_what_it_asks_for_or_says_why_not(report, tmp_path):
    run = write_answers(tmp_path / "a", {step: [trained(f"undone {step}")] for step in (1, 2, 3, 4)})
    History(run).rewind(2)
    History(run).append(step_line(3), None)
    write_lines(run / "rollouts/step_3.jsonl", [trained("redone")])
    other = write_answers(tmp_path / "b", {3: [trained("other")]}, {0: [evaluated(0, 1.0)]})
    page = report(run, other, "--steps", "2-4")

    def shown(values):
        page.browser.get(f"{page.path.as_uri()}#rollouts&" + "&".join(f"rollouts.{each}" for each in values.split()))
        settle(page.browser)
        return page.texts(".answer .tokens"), "".join(page.texts("#rollouts .note"))

    assert shown("step=3") == (["redone"], "") and shown("run=1 step=3") == (["other"], "")
    for values, why in {
        "step=1": "saved, but not in this report",
        "step=4": "A rollback undid step 4",
        "step=9": "has not reached step 9",
        "step=2 lost=1": "not in the run's undone/",
        "run=1 step=2": "has no rollouts of step 2",
        "run=7": "a run that this report lacks",
    }.items():
        answers, note = shown(values)
        assert not answers and why in note
    answers, note = shown("step=3 lost=1")
    assert answers == ["undone 3"] and "undone/after_step_2" in note
    page.one("#rollouts .note a").click()
    assert page.texts(".answer .tokens") == ["redone"]
    page.back()
    assert page.texts(".answer .tokens") == ["undone 3"]
    assert "has no evaluation answers" in page.open("#evaluations&evaluations.run=0").texts("#evaluations .note")[0]
    page.open("#evaluations&evaluations.run=1&evaluations.step=3")
    assert "no evaluation of step 3" in page.texts("#evaluations .note")[0] and not page.all(".column")


def evaluated_run(folder):
    """The set `sums` has rewards of 0 and 1. The set `essays` has four samples, and rewards in between."""
    sums = {0: [0, 1, 0, 1, 1], 4: [1, 1, 0, 0, 1], 8: [1, 0, 0, 1, "Timeout: no judge"]}
    essays = {step: [[0.1, 0.2, 0.3, 0.4], [0.9, 0.8, 0.1, 0.1], [0.6] * 4] for step in (0, 4)}
    essays[8] = [[0.7, 0.7, 0.2, 0.1], [0.9, "broke", 0.1, 0.1], [0.1, 0.1, 0.1, "broke"]]
    evaluations = {
        step: [evaluated(row, score, f"answer {row} at {step}", source="sums") for row, score in enumerate(sums[step])]
        + [evaluated(row, score, source="essays") for row, scores in enumerate(essays[step]) for score in scores]
        for step in sums
    }
    metrics = [step_line(step) for step in range(1, 9)]
    metrics[3]["eval/essays/reward"] = 0.5
    data = {"train": "rows.jsonl", "eval": {"sums": "sums.jsonl", "essays": "essays.jsonl"}}
    return write_answers(folder, evaluations=evaluations, metrics=metrics, data=data)


def test_evaluations_show_which_questions_became_right_or_wrong(report, tmp_path):
    page = report(evaluated_run(tmp_path / "run"))
    kinds = ["All 5", "Became wrong 1", "Became right 1", "With failed episodes 1", "Still wrong 1", "Still right 1"]
    assert page.texts(".kinds button") == kinds and page.texts(QUESTIONS) == [f"row {n}" for n in (1, 0, 4, 2, 3)]
    assert page.texts(".column .words") == ["answer 1 at 0", "answer 1 at 8"]
    left, right = (each.rect for each in page.all(".column"))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    press(page, ".kinds button", "With failed")
    assert page.texts(".column")[1] == "Step 8! failedfailedTimeout: no judge"
    press(page, ".kinds button", "Became wrong")
    choose(page, "To evaluation", "4")
    press(page, "#evaluations .detail button", "All 3")
    assert page.texts(".column .words") == [f"answer 3 at {step}" for step in (0, 4, 8)]
    page.open("#" + page.one("#evaluations .detail a").get_attribute("href").partition("#")[2])
    assert page.texts(".column .heading") == ["Step 0✓ right", "Step 4✗ wrong", "Step 8✓ right"]
    type_in(page.open(), "Search the evaluations", "ANSWER 2 at 8")
    assert page.texts(QUESTIONS) == ["row 2"]
    page.open("#evaluations&evaluations.step=8")  # as from a chart's point: against the evaluation before it
    assert page.texts(".column .heading b:first-child") == ["Step 4", "Step 8"]
    page.phone().tap(page.all("#evaluations .entry")[1])
    page.one("#evaluations .picker").send_keys(Keys.DOWN)
    assert page.texts("#evaluations .detail h3") == ["sums row 4"] and page.too_wide() == []
    earlier, later = (each.rect["y"] for each in page.all(".column"))
    assert later < earlier


def test_a_question_has_its_row_s_columns_and_the_end_of_its_later_answer(report, tmp_path):
    columns = {"answer": "expected" + MARKUP, "choices": [1, 2], "url": "https://me:hunter2@host"}
    later = [evaluated(0, 0.0, "W" * 300 + " so 111", columns=columns), evaluated(1, 1.0, "7")]
    run = write_answers(tmp_path / "run", evaluations={0: [evaluated(0, 1.0), evaluated(1, 1.0)], 1: later})
    page = report(run).phone()
    assert page.texts(".row-values dd") == ["expected" + MARKUP, "[1, 2]", "https://(hidden)@host"]
    assert page.texts(".ending") == ["…" + "W" * 43 + " so 111", "7"] and page.too_wide() == []
    page = report(run, "--max-tokens", 0)
    assert page.texts(".ending") == ["", ""]
    assert not page.all(".row-values") and "(hidden)@host" not in page.path.read_text()


def test_the_rule_for_right_takes_any_rewards_and_a_failure_is_no_score(report, tmp_path):
    page = report(evaluated_run(tmp_path / "run")).open("#evaluations&evaluations.set=essays")
    assert page.texts(".kinds button")[-2:] == ["Still wrong 3", "Reward rose 1"]
    type_in(page, "Least reward that passes", "0.5")
    assert page.texts("#evaluations .entry .line") == ["row 2✓ 0.6→✗ 0.1", "row 0✗ 0.25→✓ 0.425", "row 1✓ 0.475→failed"]
    assert (
        page.texts(".column .heading")[1] == "Step 8✗ wrong0 of 4 pass, 1 failed" and len(page.all(".evaluated")) == 8
    )


def test_a_chart_s_point_opens_that_evaluation_of_that_set(report, tmp_path):
    page = report(evaluated_run(tmp_path / "run")).open("#curves&curves.metric=eval/essays/reward")
    page.one(".chart.linked canvas").send_keys(Keys.RIGHT, Keys.ENTER)
    assert page.texts("#evaluations .detail h3") == ["essays row 0"]
    assert page.texts(".column .heading b:first-child") == ["Step 0", "Step 4"]


def test_users_text_stays_text(report, tmp_path):
    odd = {"source": MARKUP, "metrics": {MARKUP: 1, "__proto__": 2}, "image_digests": ["__proto__", "constructor"]}
    messages = [{"role": MARKUP, "content": MARKUP, "tool_calls": [{"name": MARKUP, "arguments": MARKUP}]}]
    answers = [evaluated(0, 1.0, prompt=MARKUP, messages=messages, **odd), evaluated(0, MARKUP, source=MARKUP)]
    outside = trained("b", episode=1, image_digests=["x"], thumbnails={"x": "http://127.0.0.1:9/a.jpg"})
    rollouts, failures = {1: [trained(MARKUP + "\u202e", **odd), outside]}, {1: [failed_group(1, MARKUP)]}
    page = report(write_answers(tmp_path / "run", rollouts, {1: answers}, failures))
    assert page.texts(".answer .tokens") == [MARKUP + "\\u{202e}"] and page.texts(LISTED)[1] == MARKUP
    assert page.texts(".column")[0].count(MARKUP) == 6 and len(page.all(".no-image")) == 4
    assert not page.all("img") and "127.0.0.1:9" not in page.path.read_text()


def test_damaged_lines_are_named_and_the_rest_is_shown(report, tmp_path, capsys):
    whole, answer = trained("whole"), evaluated(0, 1.0)
    changes = [{"output_ids": [-1]}, {"versions": []}, {"reward": "1"}, {"row": None}, {"metrics": []}]
    changes += [{"text": "unscored", "reward": math.nan, "row": 1}, {"logprobs": ["x"] * 5}, {"prompt_ids": None}]
    rollouts = [
        whole,
        *(whole | each for each in changes),
        *({k: v for k, v in whole.items() if k != x} for x in ("row", "logprobs")),
    ]
    changes = [{"prompt": [3]}, {"messages": [{"content": "a"}]}, {"text": 7}, {"reward": math.inf}, {"row": "a"}]
    run = write_answers(tmp_path / "run", {1: rollouts}, {1: [answer, *(answer | {"row": 1} | x for x in changes)]})
    for name in ("rollouts", "eval"):
        with open(run / name / "step_1.jsonl", "a") as file:
            file.write(json.dumps(whole)[:50])
    page = report(run)
    assert page.texts(LISTED) == ["whole", "whole"] and page.texts("#rollouts .score b") == ["0"]
    assert page.texts(".kinds button") == ["All 2", "Right 1", "Not scored 1"]
    for said in (capsys.readouterr().out, page.texts("main")[0]):
        assert "rollouts/step_1.jsonl, line 2 is damaged, as are lines 3, 4, 5, 6 and 6 more" in said
        assert "eval/step_1.jsonl, line 2 is damaged, as are lines 3, 4, 5, 6 and 1 more" in said


def test_runs_of_the_first_release_and_runs_without_rewards_are_shown(report, tmp_path, capsys):
    old = unpack_format_1(tmp_path)
    saved = lines(old / "rollouts/step_4.jsonl")
    page = report(old)
    shown = [float(text) for text in page.texts("#rollouts .score")]
    assert shown == pytest.approx([each["reward"] for each in saved], abs=0.001)
    assert page.texts(".answer .tokens")[0].replace("<eos>", "").strip() == saved[0]["text"]
    assert not page.one("[aria-label='Least advantage']").is_displayed() and not page.all("#evaluations")
    rollouts = {1: [trained("taught", None, None, versions=[-1] * 6, logprobs=[0.0] * 6)]}
    page = report(write_answers(tmp_path / "sft", rollouts, reward=None, trainer={"algorithm": "sft"}))
    page.at(page.one(".token")).click().perform()
    assert "from the data" in page.texts(".readout")[0] and "no reward" in page.texts("#rollouts .headline")[0]
    assert "damaged" not in capsys.readouterr().out


OWN_CODE = '''
from pictures import picture

def length(completions, n):
    if n[0] == 1:
        raise ValueError("this row can't be scored")
    return [len(str(each)) % 2 for each in completions]

class Caller:
    """Gives a tool's result whatever the model has said, since a random model would never make a call."""

    async def arun_episode(self, engine, row):
        from realsys import Conversation

        chat, messages = Conversation(engine), engine.messages(row)
        reply = await chat.reply(messages)
        result = {"role": "tool", "content": [{"type": "image", "image": picture(24, 16)}]}
        await chat.reply([*messages, reply.message, result])
        return chat.episode(metrics={"tools/failure_frequency": row["n"] % 2})
'''


@pytest.mark.slow
def test_a_real_run_with_sources_tools_images_and_failures(report, tmp_path):
    sources = {"plain": {"path": "train.jsonl"}, "tools": {"path": "train.jsonl", "workflow": "rewards.py:Caller"}}
    settings = {"rollout": {"max_staleness": 0, "group_size": 2}, "trainer": {"steps": 2, "batch_size": 6}}
    settings |= {"data": {"train": sources, "eval": sources}, "eval": {"samples": 2, "temperature": 1}}
    model = vlms.save_vlm(tmp_path / "model", "qwen3_vl")
    task = write_task(tmp_path, model, rewards=OWN_CODE, reward="rewards.py:length", **settings)
    shutil.copy(vlms.__file__, tmp_path / "pictures.py")
    vlms.picture(40, 24).save(tmp_path / "shown.png")
    write_lines(tmp_path / "train.jsonl", [{"prompt": f"Look {n}.", "n": n, "image": "shown.png"} for n in range(4)])
    run = train(task)
    failures = [each for path in (run.folder / "failed_episodes").iterdir() for each in lines(path)]
    assert sum(each["episodes"] for each in failures) == sum(x.get("rollouts/failed", 0) for x in run.metrics) > 0
    page = report(run.folder).open("#rollouts&rollouts.all=1&rollouts.failure=calls")
    assert page.texts("#rollouts .role b") == ["user", "assistant", "user", "assistant"]  # its template has no tools
    assert image_sizes(page, "#rollouts .prompt img") + image_sizes(page, ".answer img") == [[40, 24], [24, 16]]
    choose(page, "Failure", "failed")
    assert "this row can't be scored" in page.texts("#rollouts .detail")[0]
    page.open("#evaluations&evaluations.set=tools&evaluations.question=0")
    assert image_sizes(page, "#evaluations img") == [[40, 24]] + [[24, 16]] * 4
    assert "With failed episodes 1" in page.texts(".kinds button") and page.phone().too_wide() == []
