"""What the report's charts and timeline draw, and where a click on them leads."""

import itertools
import re

import pytest
from selenium.webdriver import Keys

from support.browser import settle
from support.made_up_answers import evaluated, write_answers
from support.made_up_runs import step_line, write_run

BLUE, RED, TEAL = "2f7fd1", "cf3535", "12a3b4"


def chart(page, name):
    return page.one(f"canvas[aria-label='{name}']")


def columns(page, canvas, colour):
    """The x of each column of pixels that has this colour."""
    script = """const [canvas, rgb] = arguments;
        const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height), found = new Set();
        for (let n = 0; n < data.length; n += 4)
            if (data[n + 3] > 150 && rgb.every((value, part) => Math.abs(data[n + part] - value) < 6))
                found.add((n / 4) % canvas.width);
        return [...found]"""
    return sorted(page.browser.execute_script(script, canvas, list(bytes.fromhex(colour))))


def shift_click(page, *place):
    page.at(*place).key_down(Keys.SHIFT).click().key_up(Keys.SHIFT).perform()
    return page.fragment()


def losses(steps, broken):
    return [step_line(n) | {"loss": None if n in broken else 1 / n, "logprob_gap": None} for n in range(1, steps + 1)]


def test_steps_that_are_not_finite_are_a_marked_gap(report, tmp_path):
    page = report(write_run(tmp_path / "run", losses(10, range(4, 8))))
    loss = chart(page, "loss")
    marked, line = columns(page, loss, RED), columns(page, loss, BLUE)
    assert len(marked) == pytest.approx(0.4 * (loss.size["width"] - 38), abs=4)
    assert line[0] < marked[0] and marked[-1] < line[-1] and not set(line) & set(marked)
    assert page.tip(loss, marked[5] - loss.size["width"] // 2) == "step 4: not finite, update skipped"
    assert page.texts(".chart .bad") == ["not finite at 4 steps"]
    assert page.texts("[data-label='skipped steps']") == ["4 (4\N{EN DASH}7)"]
    reward = chart(page, "reward")
    assert columns(page, reward, RED) and set(columns(page, reward, RED)) < set(columns(page, reward, BLUE))


def test_a_gap_is_seen_where_steps_are_denser_than_pixels_and_where_no_step_is_finite(report, tmp_path):
    page = report(write_run(tmp_path / "dense", losses(2000, [1234])))
    loss = chart(page, "loss")
    marked = columns(page, loss, RED)
    assert 3 <= len(marked) <= 4
    assert page.tip(loss, marked[0] - loss.size["width"] // 2).startswith("step 1234: not finite")
    page = report(write_run(tmp_path / "broken", losses(5, range(6))))
    assert page.texts(".chart .bad") == ["not finite at 5 steps"] and not columns(page, chart(page, "loss"), BLUE)
    assert len(columns(page, chart(page, "loss"), RED)) > 150


def test_a_click_gives_the_run_and_the_step_that_were_clicked(report, tmp_path):
    for name, reward, steps in (("high", 1.0, 10), ("low", 0.0, 10), ("short", 0.5, 2)):
        write_run(tmp_path / name, [step_line(n) | {"reward": reward} for n in range(1, steps + 1)])
    page = report(*(tmp_path / name for name in ("high", "low", "short")))
    reward = chart(page, "reward")
    end = reward.size["width"] // 2 - 6
    assert shift_click(page, reward, end, -50) == "#rollouts&rollouts.run=0&rollouts.step=10"
    assert shift_click(page, reward, end, 0) == "#rollouts&rollouts.run=1&rollouts.step=10"  # the third has ended
    assert shift_click(page, reward, 85 - end, -9) == "#rollouts&rollouts.run=2&rollouts.step=2"
    page.at(reward, 16, 35).click().perform()
    assert page.texts("#tip a") == [
        f"{run}: Rollouts of step {n} →" for run, n in (("low", 5), ("high", 5), ("short", 2))
    ]
    page.at(page.one("#tip a")).click().perform()
    assert page.fragment() == "#rollouts&rollouts.run=1&rollouts.step=5"


def test_an_evaluation_s_point_never_leads_to_training_rollouts(report, tmp_path):
    page = report(write_run(tmp_path / "run", [step_line(1), step_line(2, eval_reward=0.5)]))
    assert shift_click(page, chart(page, "eval/reward")) == ""
    assert page.texts("#tip") == ["step 2: 0.5This report has no answers of evaluations"]


def test_a_named_set_s_point_leads_to_that_set_s_evaluation(report, tmp_path):
    sets = {"sums": "sums.jsonl", "words": "words.jsonl"}
    lines = [step_line(n) | {f"eval/{name}/reward": 0.5 for name in sets} for n in (1, 2)]
    answers = {n: [evaluated(0, 0.5, f"{name} at {n}", source=name) for name in sets] for n in (1, 2)}
    page = report(write_answers(tmp_path / "run", None, answers, None, lines, data={"train": "a.jsonl", "eval": sets}))
    chart(page.open("#curves&curves.all=1"), "eval/words/reward").send_keys(Keys.HOME, Keys.ENTER)
    shown = page.texts("#evaluations")[0]
    assert "words at 1" in shown and "sums at" not in shown and "words at 2" not in shown


def test_each_kind_of_span_has_its_lane_and_those_of_a_lost_step_say_so(report, tmp_path):
    kinds = ["generation", "workflow", "reward", "filter", "train", "sleep", "update"]
    events = [{"kind": kind, "time": time, "seconds": 5, "step": 1} for time in (0, 10) for kind in kinds]
    page = report(write_run(tmp_path / "run", [step_line(1)], events))
    canvas = page.one("#timeline canvas")
    assert page.pixels(canvas, TEAL) > 5000
    canvas.send_keys(Keys.HOME)
    lost = []
    for _ in kinds:
        lost += page.texts("#tip > :first-child")
        page.keys(Keys.DOWN)
    assert len(set(lost)) == len(kinds) and "environment" in lost[1] and "should_accept" in lost[3]
    assert all(text.endswith("undone by a rollback") or text.startswith("made again later") for text in lost)
    page.keys(Keys.ENTER)
    assert page.fragment() == "#rollouts&rollouts.run=0&rollouts.step=1&rollouts.lost=1"
    canvas.send_keys(Keys.END, Keys.ENTER)
    assert page.fragment() == "#rollouts&rollouts.run=0&rollouts.step=1"


def test_the_filter_searches_all_charts_whatever_the_case_and_spaces(report, tmp_path):
    page = report(write_run(tmp_path / "run", [step_line(1, eval_reward=1, rewards_Format=1) | {"loss": 1}]))

    def matches(text):
        page.one("#curves input").send_keys(Keys.CONTROL, "a", Keys.NULL, text)
        return page.texts(".chart h3")

    assert matches("loss") == ["loss"]
    assert matches("Reward") == ["reward", "eval/reward", "rewards/Format"]
    assert matches("time ") == ["time/publish", "time/step", "time/train", "time/wait"]
    assert matches("format  rew") == ["rewards/Format"] == page.open(page.fragment()).texts(".chart h3")
    assert matches("<b>(") == [] and page.texts("#curves .note")[0].startswith("No match for “<b>(”")


@pytest.mark.parametrize("on_phone", [False, True])
def test_ticks_and_titles_differ_and_fit(report, browser, tmp_path, on_phone):
    long = "sources/a_long_name_for_a_source/rewards/a_long_name_for_a_reward/"
    ranges = {long + "mean": (1.001, 1.002), long + "max": (1.02e-4, 1.03e-4), "x/large": (1.5e7, 1.51e7)}
    ranges |= {"x/negative": (-123450.0, -123410.0), "x/flat": (0, 0), "x/wide": (-1e90, 1e90), "x/tiny": (0, 3e-40)}
    lines = [{"step": 100_000 * (n + 1)} | {name: ends[n] for name, ends in ranges.items()} for n in (0, 1)]
    page = report(write_run(tmp_path / "run", lines))
    if on_phone:
        page.phone()
    browser.execute_script("""const {prototype} = CanvasRenderingContext2D, {fillText} = prototype;
        prototype.fillText = function (text, x, y, room) {
            const [labels, {width}] = [(this.canvas.labels ??= {}), this.measureText(text)];
            labels[[x, y]] = {text, x, width, room, isLeft: this.textAlign === 'right'};
            fillText.call(this, text, x, y);
        }""")
    page.one("#curves .more").click()
    settle(browser)
    for name, (low, high) in ranges.items():
        labels = browser.execute_script("return Object.values(arguments[0].labels)", canvas := chart(page, name))
        left, below = ([each for each in labels if each["isLeft"] == side] for side in (True, False))
        values = [float(each["text"].replace(",", "")) for each in left]
        assert len(values) >= 2 and values == sorted(set(values)), left
        assert low == high or all(low <= value <= high for value in values), left
        assert all(each["width"] <= each["room"] for each in left)
        assert len(below) >= 2 and all(re.fullmatch(r"[\d,]+", each["text"]) for each in below)
        edges = [edge for each in below for edge in (each["x"], each["x"] + each["width"])]
        assert all(a <= b + 0.01 for a, b in itertools.pairwise([0, *edges, canvas.size["width"] + 1]))
    is_cut = "return [...document.querySelectorAll('h3')].some((each) => each.scrollWidth > each.clientWidth)"
    assert {long + "mean", long + "max"} < set(page.texts(".chart h3")) and not browser.execute_script(is_cut)
