"""The report, in a real browser."""

import itertools
import json
import shutil

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from realsys.cli import main
from support.browser import settle
from support.made_up_runs import sample_line, step_line, write_long_run, write_run

MARKUP = '</script><img src=x onerror="document.title=1"><!-- &amp; $data'


def test_markup_in_a_run_s_files_is_shown_as_text(report, browser, tmp_path):
    events = [{"kind": "start", "time": 0}, {"kind": "fault", "time": 1, "worker": MARKUP, "error": MARKUP}]
    lines = [step_line(1) | {MARKUP: 1, "__proto__": 2, "constructor": None}]
    rollouts = {1: [sample_line(MARKUP + "\x1b\u202e")]}
    status, data = {"state": "failed", "error": MARKUP}, {"train": "rows.jsonl", "system_prompt": MARKUP}
    page = report(write_run(tmp_path / "<b>run", lines, events, rollouts, status, data=data))
    for summary in page.all("summary, #curves .more"):
        summary.click()
    settle(browser)
    assert page.texts(".answer .tokens") == [MARKUP + "\\u{1b}\\u{202e}"]
    assert all(MARKUP in page.texts(f"#{part}")[0] for part in ("summary", "curves", "timeline"))
    assert json.dumps(MARKUP) in page.texts("#settings")[0]
    assert browser.title.startswith("<b>run") and not page.all("img, h1 b")


def test_runs_stand_side_by_side_without_their_credentials(report, tmp_path):
    secrets = {"workers": {"rollout_worker": {"env": {"JUDGE": "hunter2"}}}, "name_store": "redis://:hunter2@head"}
    secrets["reward"] = {"path": "math", "args": {"api_key": "hunter2", "url": "https://me:hunter2@judge"}}
    for name, lr, wait in (("a", 1e-6, 9), ("b", 2e-6, 0.1)):
        lines = [step_line(n, wait) | {"reward": n * lr} for n in range(1, 9)]
        write_run(tmp_path / name / "run", lines, rollouts={8: [sample_line(name)]}, trainer={"lr": lr}, **secrets)
    page = report(tmp_path / "a" / "run", tmp_path / "b" / "run")
    assert page.texts("#summary td:first-child") == ["a/run", "b/run"]
    assert page.texts("#summary td:last-child") == ["generation", "training"]
    assert "trainer.lr1e-062e-06" in page.texts("#settings tr")
    reward = page.all("#curves canvas")[0]
    assert page.pixels(reward, "2f7fd1") > 50 and page.pixels(reward, "e08a1e") > 50
    assert page.tip(reward, 20) == "a/run, step 4: 0.000004b/run, step 4: 0.000008"
    Select(page.all("[aria-label=Run]")[0]).select_by_index(1)
    assert page.texts(".answer .tokens") == ["b"]
    assert "hunter2" not in (tmp_path / "report.html").read_text()


def test_the_timeline_shows_faults_and_lost_steps_and_skips_time_between_starts(report, browser, tmp_path):
    def train(step, time):
        return {"kind": "train", "time": time, "seconds": 10, "step": step}

    events = [{"kind": "start", "time": 0}, train(1, 0), train(2, 10)]
    events += [{"kind": "fault", "time": 20, "worker": "model_worker/0", "error": "it was killed"}]
    events += [{"kind": "start", "time": 40000}, train(2, 40000), train(3, 40010)]
    rollouts = {step: [sample_line(str(step))] for step in (1, 2, 3)}
    page = report(write_run(tmp_path / "run", [step_line(n) for n in (1, 2, 3)], events, rollouts))
    (canvas,) = page.all("#timeline canvas")
    assert "42 s" in page.texts("#summary td")
    assert page.pixels(canvas, "2a9d62") / page.pixels(canvas, "cf3535") == pytest.approx(3, rel=0.1)
    width, lane = canvas.size["width"], 10 - canvas.size["height"] // 2
    assert page.tip(canvas, -width // 10, lane) == "made again later: step 2: 10 s"
    page.at(canvas, -width // 3, lane).key_down(Keys.SHIFT).click().key_up(Keys.SHIFT).perform()
    assert page.texts(".answer .tokens") == ["1"]
    page.at(canvas, width // 3, lane).click_and_hold().move_by_offset(50, 0).release().perform()
    assert page.tip(canvas, -width // 3, lane) == "training step 3: 10 s"


@pytest.mark.slow
def test_a_long_run_gives_a_small_page_with_rollouts_from_all_over_it(report, tmp_path):
    page = report(write_long_run(tmp_path / "run", 10_000, 16), "--max-tokens", 100_000)
    steps = [int(text.split()[1]) for text in page.texts("[aria-label=Step] option")[1:]]
    assert (steps[0], steps[-1]) == (1, 10_000) and max(b - a for a, b in itertools.pairwise(steps)) < 700
    assert len(page.all("*")) < 3000 and (tmp_path / "report.html").stat().st_size < 8e6
    assert page.pixels(page.all("#timeline canvas")[0], "2a9d62") > 5000


def test_a_run_without_steps_timeline_or_tokenizer_is_still_shown(report, tmp_path, capsys):
    empty = write_run(tmp_path / "empty", [], [{"kind": "start", "time": 0}])
    assert "No step has ended yet." in report(empty).texts("#curves")[0]
    bare = write_run(tmp_path / "bare", [step_line(1)], rollouts={1: [sample_line("hello")]})
    shutil.rmtree(bare / "final")
    with open(bare / "metrics.jsonl", "a") as file:
        file.write('{"step": 2, "rew')
    page = report(bare, empty)
    assert page.texts(".answer pre") == ["hello"] and len(page.all(".answer .token")) == 5
    assert "for want of the tokenizer" in capsys.readouterr().out


def test_what_can_t_be_reported_is_refused_and_nothing_is_overwritten(tmp_path, capsys):
    run = write_run(tmp_path / "run", [step_line(1)])
    before = (run / "metrics.jsonl").read_text()
    assert main(["report", str(run), "-o", str(run / "metrics.jsonl")]) == main(["report", str(tmp_path)]) == 2
    assert (run / "metrics.jsonl").read_text() == before
    messages = capsys.readouterr().err
    assert "is not a report" in messages and f"did you mean {run}?" in messages
