"""A process that the tests fork from their template behaves as a fresh interpreter does."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from support import forking
from support.control import alive, until

REPORT = """
import json, os, signal, sys, psutil
me = psutil.Process()
os.write(int(sys.argv[1]), b"passed")
print(json.dumps({
    "forked": bool(me.children()),
    "parent": os.getppid(),
    "leads": [os.getsid(0) == me.pid, os.getpgrp() == me.pid],
    "environment": [dict(os.environ), me.environ()],
    "arguments": [sys.argv, [word for word in me.cmdline() if word]],
    "paths": [os.getcwd(), sys.path, __name__, __file__],
    "stdin": sys.stdin.read(),
    "signals": [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
    "large": sorted({"torch", "transformers", "realsys"} & sys.modules.keys()),
}))
"""
FAMILY = """
import os, random, subprocess, sys, numpy, torch
draws = random.random(), numpy.random.rand(), torch.rand(2).sum().item()
print(os.getppid(), torch.get_num_threads(), *draws, flush=True)
if sys.argv[1:]:
    subprocess.run([sys.executable, __file__], env=os.environ | {"MKL_NUM_THREADS": "2"})
    input()
"""


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """These tests need the template, so they also use it when the others don't."""
    if sys.platform != "linux":
        pytest.skip("only Linux has subreapers")
    if subprocess.Popen._execute_child is not forking._fork_or_execute:
        monkeypatch.setattr(forking, "_start_variables", forking._read_at_start(os.environ))
        monkeypatch.setattr(subprocess.Popen, "_execute_child", forking._fork_or_execute)


def both_ways(monkeypatch, *args, **options):
    for enabled in (True, False):
        monkeypatch.setattr(forking, "enabled", enabled)
        yield subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=60, **options)


@pytest.mark.parametrize(("form", "new_session"), [("report.py", True), ("-m report", False)])
def test_a_copy_starts_as_a_fresh_interpreter_does(monkeypatch, tmp_path, form, new_session):
    (tmp_path / "report.py").write_text(REPORT)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "more"), "WORD": "é=1"}
    with open(tmp_path / "passed", "wb") as file:
        options = {"cwd": tmp_path, "env": env, "input": "hello", "start_new_session": new_session}
        runs = both_ways(monkeypatch, *form.split(), str(file.fileno()), pass_fds=[file.fileno()], **options)
        copy, fresh = (json.loads(done.stdout) for done in runs)
    assert (copy.pop("forked"), fresh.pop("forked")) == (True, False)
    assert copy == fresh
    assert (tmp_path / "passed").read_text() == "passed" * 2


@pytest.mark.parametrize(
    "ending", ["pass", "sys.exit(3)", "sys.exit('why')", "1 / 0", "raise KeyboardInterrupt", "os.kill(os.getpid(), 15)"]
)
def test_a_copy_ends_as_a_fresh_interpreter_does(monkeypatch, ending):
    code = (
        f"import atexit, os, sys, threading as t; atexit.register(print, 2); t.Timer(0.1, print, [1]).start(); {ending}"
    )
    copy, fresh = ((x.returncode, x.stdout, x.stderr.splitlines()[-1:]) for x in both_ways(monkeypatch, "-c", code))
    assert copy == fresh


def test_what_the_tests_import_sets_no_variable_that_would_turn_forking_off():
    import torch._dynamo  # noqa: F401

    assert forking._read_at_start(os.environ) == forking._start_variables


def test_a_variable_that_is_read_at_start_gets_a_fresh_interpreter():
    argv = [sys.executable, "-c", "import sys; sys.exit(sys.flags.optimize)"]
    assert subprocess.run(argv, env=os.environ | {"PYTHONOPTIMIZE": "2"}).returncode == 2


def test_copies_have_their_own_children_threads_and_seeds_and_leave_nothing_when_killed(tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    argv, env = [sys.executable, tmp_path / "family.py", "parent"], os.environ | {"MKL_NUM_THREADS": "1"}
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        parent, child = (process.stdout.readline().split() for _ in range(2))
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (parent[:2], child[:2]) == ([str(os.getpid()), "1"], [str(process.pid), "2"])
    assert not set(parent[2:]) & set(child[2:])
    assert descendants
    until(lambda: not any(alive(each.pid) for each in descendants), 10)
