"""Secrets reach no terminal, log, run folder or report, and a run can still be resumed."""

import hashlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import yaml

from realsys import masking
from realsys.cli import main
from realsys.config import fingerprints
from realsys.config.file import load_config
from realsys.config.recorded import config_text, shown_settings
from realsys.config.redaction import redact
from realsys.errors import ConfigError
from realsys.report.record import Record
from realsys.report.summary import summarise
from realsys.runs.folder.run_folder import RunFolder
from support.made_up_runs import step_line, write_run
from support.runs import train
from support.tiny import write_task

KEY = "zq7Secret41xKp"
BASE = {"model": "m", "data": {"train": "rows.jsonl"}, "reward": "math"}


def judge(**args):
    return {"reward": {"path": "rewards.py:judge", "args": args}}


def write(folder, name="mine.yaml", **settings):
    (folder / name).write_text(yaml.safe_dump(BASE | {"run_dir": "run"} | settings))
    return folder / name


def begin(source, *overrides):
    """Start a run's folder as training does, as if it had made a step. Returns the changes."""
    run = load_config(source, overrides)
    folder = RunFolder(run.run_dir)
    changes = folder.begin(run, {})
    (folder.path / "metrics.jsonl").write_text('{"step": 1, "loss": 0}\n')
    return changes


def everything_in(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


PLACES = [
    *(judge(**{name: KEY}) for name in ("api_key", "bearer", "x")),
    judge(api_keys=[KEY]),
    judge(api_keys={KEY: "me"}),
    judge(headers={"Cookie": f"session={KEY}"}),
    judge(headers=[["X-Team", KEY]]),
    *(judge(url=url) for url in (f"https://j/v1?access_token={KEY}", f"https://j?a={KEY}", f"https://{KEY}@j")),
    *(judge(url=url) for url in (f"https://j/hooks/{KEY}", f"https://j/#{KEY}", f"postgres://me:{KEY}/x@db")),
    judge(dsn=f"host=db password={KEY}"),
    {"reward": {"path": "math", "args": {"other": KEY}}},
    {"workflow": {"path": "flows.py:Mine", "args": {"pattern": KEY}}},
    {"workflows": {"a": {"path": "agent", "args": {"command": f"python agent.py --login {KEY}"}}}},
    {"workers": {"rollout_worker": {"env": {"JUDGE": KEY}}}},
    {"workers": {"mine": {"class": "w.py:W", "config": {"deep": [{"er": KEY}]}}}},
    *({"server": {"backend": "vllm", "args": args}} for args in (f"--api-key {KEY}", f"--x={KEY}", f"-p{KEY}")),
    {"server": {"backend": "vllm", "env": {"HF": KEY}}},
    {"server": {"backend": "vllm", "urls": f"me:{KEY}@host:1"}},
    {"name_store": f"rediss://head?password={KEY}"},
    {"data": {"train": f"https://me:{KEY}@host/rows.jsonl"}},
]


@pytest.mark.parametrize("settings", PLACES, ids=range(len(PLACES)))
def test_a_secret_is_hidden_wherever_it_stands(tmp_path, settings):
    run = load_config(write(tmp_path, **settings))
    assert KEY in str(run.plain()) and KEY not in config_text(run)
    assert redact(shown_settings(run)) == shown_settings(run)
    if "data" not in settings:
        (tmp_path / "printed.yaml").write_text(config_text(run))
        assert load_config(tmp_path / "printed.yaml") == run


def test_what_is_known_to_be_safe_is_shown(tmp_path):
    settings = judge(max_tokens=512, strict=True, scale=[0.5, 2], url="https://judge:8000/v1", rubric=str(tmp_path))
    settings["reward"] = [settings["reward"], {"path": "exact_match", "args": {"column": "gold", "pattern": "A: (.+)"}}]
    settings["workflow"] = {"path": "agent", "args": {"command": "python agent.py --turns 3", "max_turns": 4}}
    settings["server"] = {"backend": "vllm", "args": "--enforce-eager --seed 7 --kv-cache-dtype=fp8"}
    settings["workers"] = {"model_worker": {"env": {"NCCL_SOCKET_IFNAME": "eth0", "RETRIES": 3, "FAST": "true"}}}
    run = load_config(write(tmp_path, name_store="redis://head:6379/0", **settings))
    assert yaml.safe_load(config_text(run)) == run.plain()
    assert "90210" not in config_text(load_config(BASE | judge(pin=90210)))


def test_a_rotated_key_is_a_change_without_its_values(tmp_path, monkeypatch):
    for key, changed in ((KEY, False), (KEY, False), (KEY + "2", True)):
        monkeypatch.setenv("JUDGE", key + "env")
        workers = {"rollout_worker": {"env": {"A": key, "B": "Bearer ${env:JUDGE}"}}}
        changes = begin(write(tmp_path, workers=workers, **judge(api_key=key)))
        expected = ["reward", "workers.rollout_worker.env.A", "workers.rollout_worker.env.B"]
        assert [change.partition(":")[0] for change in changes] == (expected if changed else [])
    assert "env.B" in (tmp_path / "run" / "changes.jsonl").read_text() and KEY not in everything_in(tmp_path / "run")
    assert load_config(tmp_path / "run" / "config.yaml").workers["rollout_worker"].env["B"] == f"Bearer {KEY}2env"
    monkeypatch.delenv("JUDGE")
    with pytest.raises(ConfigError, match=r"workers.rollout_worker.env.B needs the environment variable JUDGE"):
        load_config(tmp_path / "run" / "config.yaml")
    assert Record(tmp_path / "run").config.model == "m"  # watching a run needs no secret


def test_a_folder_s_own_config_finds_its_values_or_names_the_keys(tmp_path):
    begin(mine := write(tmp_path, **judge(api_key=KEY, style="brief")))
    own = shutil.copytree(tmp_path / "run", tmp_path / "copy") / "config.yaml"
    assert load_config(own).reward == load_config(mine).reward
    assert begin(tmp_path / "run" / "config.yaml") == begin(tmp_path / "run" / "config.yaml") == []
    write(tmp_path, **judge(api_key=KEY, style="wordy"))  # edited for another experiment
    with pytest.raises(ConfigError, match=r"add: reward.0.args.style=VALUE\."):
        load_config(own)
    assert load_config(mine, ["reward.0.args.style=brief"]).reward[0].args["style"] == "brief"
    mine.unlink()
    given = ["reward.0.args.style=brief", f"reward.0.args.api_key={KEY}"]
    assert load_config(own, given).reward[0].args == {"api_key": KEY, "style": "brief"}


def test_a_folder_of_format_1_is_redacted_and_resumes_from_its_own_config(tmp_path):
    fault = {"kind": "fault", "time": 1, "worker": "w", "error": f"401 for {KEY}"}
    folder = write_run(tmp_path / "run", [step_line(1, loss=0)], [fault], status={"error": KEY}, **judge(x=KEY))
    assert KEY in (folder / "config.yaml").read_text() and KEY not in json.dumps(summarise(Record(folder)))
    shutil.rmtree(folder / "final")  # a made-up one, without a trainer's state
    assert begin(folder / "config.yaml") == begin(folder / "config.yaml") == []
    assert KEY not in (folder / "config.yaml").read_text()
    assert load_config(folder / "config.yaml").reward[0].args == {"x": KEY}


def test_runs_that_differ_in_a_hidden_value_differ_and_no_guess_can_be_tested(tmp_path, monkeypatch):
    def shown(value):
        return shown_settings(load_config(BASE | judge(password=value)))["reward"][0]["args"]["password"]

    first = shown("123456")
    assert first == shown("123456") != shown("123457")
    assert (fingerprints.private_folder() / "fingerprint-key").stat().st_mode & 0o077 == 0
    begin(write(tmp_path, **judge(password="123456")))
    monkeypatch.setattr(fingerprints, "_key", hashlib.sha256(b"someone else").digest)
    assert shown("123456")[-13:] != first[-13:]
    assert "perhaps" in begin(tmp_path / "mine.yaml")[0]


@pytest.mark.parametrize(
    "override",
    [
        f"workers.rollout_worker.env=A={KEY}",
        f"workers.rollout_worker.env.A=[{KEY}]",
        f"workers.rollout_worker.env.A=*{KEY}",
        f"workers.rollout_worker.env.A=!{KEY} a",
        f"workers.rollout_worker={KEY}",
        f"reward=[[{{api_key: {KEY}}}]]",
        f"reward={{path: math, api_key:{KEY}}}",
        f"data.train=https://me:{KEY}@host/rows.jsonl",
        f"server={{backend: vllm, urls: 'http://me:{KEY}@host'}}",
        KEY,
    ],
)
def test_an_error_does_not_echo_what_may_be_a_secret(tmp_path, capsys, override):
    assert main(["train", str(write(tmp_path)), override, "--dry-run"]) == 2
    assert KEY not in "".join(capsys.readouterr())


def test_a_secret_is_masked_however_the_stream_is_cut():
    load_config(BASE | judge(style="strict", header=f"Bearer {KEY}", password='pä"ss'))
    text = f"é strict {KEY}{KEY[:5]} " + json.dumps('pä"ss') + f" http://a:b@c {KEY[:3]}"
    expected = f'é strict (hidden){KEY[:5]} "(hidden)" http://a:b@c {KEY[:3]}'
    assert masking.mask(text) == expected.replace("a:b", "(hidden)")
    data, draws = text.replace("a:b@", "").encode(), random.Random(0)
    for _ in range(100):
        cuts = [0, *sorted(draws.sample(range(1, len(data)), 8)), len(data)]
        stream = masking.StreamMask()
        masked = b"".join(stream.feed(data[a:b]) for a, b in itertools.pairwise(cuts)) + stream.feed(b"")
        assert masked.decode() == expected.replace("a:b@", "")


LEAKY = """
import os, sys

def judge(completions, api_key, **columns):
    print("calling with", api_key, os.environ["JUDGE"], file=sys.stderr)
    raise PermissionError(f"401 for {api_key} and {os.environ['JUDGE']}")
"""


def test_a_run_masks_what_its_workers_print_and_raise(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("MINE", KEY[::-1])
    (tmp_path / "leaky.py").write_text(LEAKY)
    reward = [{"path": "leaky.py:judge", "args": {"api_key": KEY}}]
    config = write_task(
        tmp_path, tiny_model, reward=reward, workers={"rollout_worker": {"env": {"JUDGE": "${env:MINE}"}}}
    )
    run = train(config, code=1)
    written = everything_in(run.folder)
    assert "calling with (hidden) (hidden)" in written and "401 for (hidden) and (hidden)" in run.output
    assert KEY not in written + run.output and KEY[::-1] not in written + run.output
    with open(log := tmp_path / "eval.txt", "w") as output:
        argv = [
            sys.executable,
            "-m",
            "realsys",
            "eval",
            run.folder / "config.yaml",
            "--limit",
            "1",
            f"data.eval={tmp_path}/train.jsonl",
        ]
        subprocess.run(argv, stdout=output, stderr=output, env=os.environ | {"JUDGE": KEY[::-1]}, timeout=200)
    assert "calling with (hidden) (hidden)" in log.read_text() and KEY not in log.read_text()
