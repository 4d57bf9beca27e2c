"""Signals, and readers of stdout that close or stall. Each case runs a small script."""

import os
import signal
import subprocess
import sys

import pytest

from realsys.launch.reaper import ENDING_SIGNALS
from realsys.launch.streams import MAX_QUEUED_BYTES
from support.control import PATIENCE, Pythons, finished, until


@pytest.fixture
def python():
    with Pythons() as start:
        yield lambda *args, **options: start(*args, env={"PYTHONPATH": os.pathsep.join(sys.path)}, **options)


def test_each_fatal_signal_causes_one_clean_stop_and_an_ignored_one_stays_ignored(python):
    script = """
import signal, time
from realsys.launch.signals import ENDING_SIGNALS, Signalled, stop_on_signals

for number in ENDING_SIGNALS:
    signal.signal(number, signal.SIG_DFL)
for number in ENDING_SIGNALS:
    with stop_on_signals():
        try:
            signal.raise_signal(number)
        except (Signalled, KeyboardInterrupt) as stop:
            for again in (number, signal.SIGHUP, signal.SIGTERM):
                signal.raise_signal(again)
            print(int(getattr(stop, "number", signal.SIGINT)))
    assert signal.getsignal(number) == signal.SIG_DFL
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.signal(signal.SIGALRM, lambda *_: print("the program's own"))
with stop_on_signals() as handler:
    signal.raise_signal(signal.SIGHUP)
    signal.raise_signal(signal.SIGALRM)
    handler.stopping()
    time.sleep(0.6)
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        print("abandoned")
"""
    code, out, err = finished(python("-c", script))
    assert (code, out.splitlines()) == (
        0,
        [*(str(int(x)) for x in ENDING_SIGNALS), "the program's own", "abandoned"],
    ), err
    assert {signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU} < set(ENDING_SIGNALS)


FLOOD = """
import pathlib, subprocess, sys
from realsys.launch.streams import guarded_streams

with guarded_streams(eval(sys.argv[2])):
    for number in range(300):
        print(number, "x" * 100_000, file=sys.stderr if number % 2 else sys.stdout)
    subprocess.run([sys.executable, "-c", "print('child ' * 50_000)"], check=True)
    pathlib.Path(sys.argv[1]).touch()
"""


@pytest.mark.parametrize("reader", ["closed", "blocked", "absent", "full disk"])
def test_writes_neither_fail_nor_block_when_the_reader_is_lost(tmp_path, reader):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb") as out, open("/dev/full", "wb") as full:
        if reader == "closed":
            pipe.close()
        shell = ["sh", "-c", 'exec "$@" >&- 2>&-', "-"] if reader == "absent" else []
        argv, target = (
            [*shell, sys.executable, "-c", FLOOD, tmp_path / "done", "0.1"],
            full if reader == "full disk" else out,
        )
        assert subprocess.run(argv, stdout=target, stderr=target, timeout=PATIENCE).returncode == 0
    assert (tmp_path / "done").exists()


def test_a_reader_that_comes_back_gets_the_latest_output_in_order(tmp_path):
    argv = [sys.executable, "-c", FLOOD, tmp_path / "done", "None"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        until((tmp_path / "done").exists)
        out = process.stdout.read()
    assert MAX_QUEUED_BYTES / 2 < len(out) < MAX_QUEUED_BYTES + (1 << 20)
    assert "bytes of output were dropped" in out and out.count("child ") == 50_000
    assert [line.split()[0] for line in out.splitlines()[-11:-1]] == [str(number) for number in range(290, 300)]
