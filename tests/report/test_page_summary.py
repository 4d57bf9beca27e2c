"""The report's summary, findings and settings."""

import hashlib
import json

from selenium.webdriver import Keys

from realsys.config.file import load_config
from realsys.config.recorded import comparable_run, config_text, describe_changes
from realsys.report.record import Record
from realsys.report.settings import compared_settings
from realsys.report.summary import summarise
from realsys.runs.folder.run_folder import RunFolder
from support.made_up_runs import step_line, write_lines, write_run

LINES = [step_line(n) for n in range(1, 7)]


def judged(folder, key):
    reward = {"path": "mine.py:judge", "args": {"answer_key": key}}
    workers = {"rollout_worker": {"env": {"JUDGE": key, "SAME": "hunter0"}}}
    write_run(folder, LINES, model="/no/model", reward=reward, workers=workers)
    (folder / "config.yaml").write_text(config_text(load_config(folder / "config.yaml")))  # as a run writes it
    return folder


def differences(page):
    return page.texts("#settings > .stack > :not(.changes) [scope=row]")


def test_hidden_settings_and_edited_inputs_are_listed_as_differing_and_stay_hidden(report, tmp_path):
    runs = [judged(tmp_path / "a", "hunter1"), judged(tmp_path / "b", "hunter2")]
    digests = [hashlib.sha256(bytes([n])).hexdigest() for n in range(2)]
    for run, digest in zip(runs, digests, strict=True):
        record = {"format_version": 1, "digests": {"data.train": digest, "model": "same"}}
        (run / "run.json").write_text(json.dumps(record))
    page = report(*runs)
    remark = "the hidden values differ"
    assert set(differences(page)) == {
        *(f"reward{remark}", f"workers.rollout_worker.env.JUDGE{remark}"),
        "content of data.train",
    }
    assert not any(secret in page.path.read_text() for secret in ("hunter", digests[0][:12]))


def test_values_that_two_users_hid_are_not_said_to_differ(report, tmp_path, monkeypatch):
    first = judged(tmp_path / "a", "hunter1")
    monkeypatch.setattr("realsys.config.fingerprints._key", lambda: b"another user's")
    found = differences(report(first, judged(tmp_path / "b", "hunter1")))
    assert len(found) == 3 and all(text.endswith("they may be equal") for text in found)


def test_a_setting_that_changed_at_a_resume_is_shown_at_its_step(report, tmp_path):
    steady, resumed = (write_run(tmp_path / name, LINES, trainer={"lr": 0.5}) for name in ("steady", "resumed"))
    before, after = (load_config(resumed / "config.yaml", [f"trainer.lr={lr}"]) for lr in (0.003, 0.5))
    changes = describe_changes(comparable_run(before), comparable_run(after))
    write_lines(resumed / "changes.jsonl", [{"after_step": 4, "changes": changes}])
    page = report(steady, resumed)
    assert page.texts(".changes tr") == ["resumed, after step 4trainer.lr: 0.003 → 0.5"]
    assert "trainer.lr0.50.003, then 0.5 after step 4" in page.texts("#settings tr")
    canvas = page.one("#curves canvas")
    canvas.send_keys(Keys.END, Keys.LEFT)
    assert "after step 4, trainer.lr: 0.003 → 0.5" in page.texts("#tip")[0]
    canvas.send_keys(Keys.HOME)
    assert "trainer.lr" not in page.texts("#tip")[0]


def test_changes_that_the_first_release_recorded_in_clear_are_redacted(tmp_path):
    run = write_run(tmp_path, LINES, workflow={"path": "tool_calling", "args": {"tools": "b"}})
    hidden = [
        'workers.rollout_worker.env.JUDGE: "hunter1" -> "hunter2"',
        'reward: [{"path": "a.py:f", "args": {"key": "hunter1"}}] -> [{"path": "a.py:f", "args": {"key": "hunter2"}}]',
        'ray.address: (not set) -> "ray://me:hunter2@head:1"',
        'workflow.args.key: "hunter1" -> "hunt',
    ]
    shown = ['data.template: "a -> b" -> "c: d"', 'workflow.args.tools: "a" -> "b"', "data.train: its content"]
    write_lines(run / "changes.jsonl", [{"after_step": 2, "changes": [*hidden, *shown, 'run_dir: "a" -> "b"']}])
    changes = compared_settings([Record(run)])[0]["changes"]
    assert "hunt" not in json.dumps(changes) and all(each["old"] != each["new"] for each in changes[:3])
    assert [list(each.values()) for each in changes[3:]] == [
        [2, "workflow.args.key"],
        [2, "data.template", '"a -> b"', '"c: d"'],
        [2, "workflow.args.tools", '"a"', '"b"'],
        [2, "data.train"],
    ]


def test_a_damaged_line_is_named_on_the_page(report, tmp_path):
    run = write_run(tmp_path / "run", LINES)
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().replace('"step": 3,', '"step": 3'))
    page = report(run)
    assert page.texts("#summary .damage") == ["metrics.jsonl, line 3 is damaged. The rest is shown."]
    assert page.texts("[data-label=step]") == ["6 of 6"]


def test_a_live_run_without_rewards_leads_with_its_loss(report, tmp_path):
    lines = [{name: x for name, x in line.items() if name != "reward"} | {"loss": 7 - line["step"]} for line in LINES]
    run = write_run(tmp_path / "run", lines, None, None, {"state": "running"}, reward=[], trainer={"algorithm": "sft"})
    with RunFolder(run).held(), open(run / "metrics.jsonl", "a") as file:
        print('{"step": 7, "lo', end="", file=file, flush=True)
        page = report(run)
    assert page.texts(".chart h3")[0] == "loss" and page.texts("[data-label^=loss]") == ["6 → 1"]
    assert "had not ended" in page.texts("#summary")[0] and not page.all(".damage, [data-label^=reward]")


def test_a_finding_gives_its_evidence_and_setting_and_leads_to_its_chart(report, tmp_path):
    lines = [step_line(n, completions_clipped_ratio=0.9) | {"loss": 1} for n in range(1, 41)]
    run = write_run(tmp_path / "run", lines, sampling={"max_new_tokens": 10})
    (finding,) = summarise(Record(run))["findings"]
    page = report(run)
    assert all(finding[part] in page.texts(".finding")[0] for part in ("title", "evidence", "reason"))
    assert page.texts(".finding code") == [finding["setting"]] and "max_new_tokens" in finding["setting"]
    page.one(".finding a").send_keys(Keys.ENTER)
    assert page.focused().text == "completions/clipped_ratio" == page.open(page.fragment()).focused().text
