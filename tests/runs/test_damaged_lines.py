"""A torn or damaged line hides nothing but itself, and a full disk tears none."""

import subprocess
import sys

import pytest

from realsys.cli import main
from realsys.report.record import Record
from realsys.runs.folder.history import History
from realsys.runs.folder.timeline import Timeline
from realsys.runs.status import StatusFile, read_status
from support.made_up_runs import step_line, write_run

DAMAGE = [b'{"step": 2, "rew', b'{"kind": "tr{"kind": "end", "time": 1}', b"\0" * 50, b"\xff", b"[]", b'{"step": "2"}']


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_line_is_named_and_the_rest_is_read(tmp_path, capsys, damage):
    run = write_run(tmp_path / "run", [step_line(step) for step in range(1, 6)])
    StatusFile(run).update(state="stopped", step=5)
    Timeline(run).add([{"kind": "train", "time": step, "seconds": 0.5, "step": step} for step in range(1, 6)])
    (run / "ledger.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in range(1, 6)))
    for name in ("metrics", "timeline", "ledger"):
        lines = (path := run / f"{name}.jsonl").read_bytes().splitlines(True)
        path.write_bytes(b"".join([lines[0], damage + b"\n", *lines[2:], damage]))
    for command in ("report", "top"):
        assert main([command, str(run)]) == 0
        out = capsys.readouterr().out
        assert "metrics.jsonl, line 2 is damaged" in out and "timeline.jsonl, line 2 is damaged" in out
    assert main(["status", str(run)]) == 0
    history = History(run)
    history.rewind(4)
    history.append(step_line(5), {})
    Timeline(run)
    assert [line["step"] for line in Record(run).metrics()] == [1, 3, 4, 5]
    assert Record(run).events()[-1]["kind"] == "start"


def test_a_full_disk_tears_no_line_and_the_status_still_tells_the_end(tmp_path):
    script = """
import contextlib, os, pathlib, shutil, sys
from realsys.runs.folder.history import History
from realsys.runs.status import StatusFile
from realsys.runs.folder.timeline import Timeline

run = pathlib.Path(sys.argv[1], "disk")
status, timeline, history = StatusFile(run), Timeline(run), History(run)
history.append({"step": 1}, {})
with contextlib.suppress(OSError):
    (run / "filler").write_bytes(bytes(1 << 20))
timeline.note("fault", error="x" * 9000)
try:
    history.append({"step": 2, "x" * 9000: 1}, None)
except OSError as error:
    status.update(state="failed", error=str(error))
os.remove(run / "filler")
timeline.note("end")
shutil.copytree(run, run.with_name("copy"))
"""
    (tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=256k none {tmp_path / "disk"} && exec "$@"'
    subprocess.run(["unshare", "-Urm", "sh", "-c", mount, "-", sys.executable, "-c", script, tmp_path], check=True)
    files = {path.name: path.read_text() for path in (tmp_path / "copy").iterdir()}
    assert files.keys() == {"status.json", "timeline.jsonl", "metrics.jsonl", "ledger.jsonl"}
    assert files["metrics.jsonl"] == '{"step": 1}\n' and "fault" not in files["timeline.jsonl"]
    error = read_status(tmp_path / "copy")["error"]
    assert "No space left" in error and "metrics.jsonl" in error
