"""`realsys eval --debug`, with a real debugger on a terminal, and with a stand-in for one in this process."""

import asyncio
import os
import pty
import select
import subprocess
import sys
import threading
import time

import pytest

from realsys.cli import main
from realsys.rollout.debugging import OneAtATime
from realsys.rollout.joint_scoring import one_group, scored_jointly
from support.runs import PATIENCE, lines
from support.tiny import write_task

CODE = """
import asyncio, signal

def vowels(completions, n, **columns):
    breakpoint()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # these two need a main thread that runs no event loop
    asyncio.run(asyncio.sleep(0))
    return [1 / (n[0] - 1) + sum(word in "aeiou" for word in text.split()) for text in completions]

class Environment:
    def reset(self, n, **columns):
        breakpoint()
"""
WORKFLOW = {"path": "multi_turn", "args": {"environment": "rewards.py:Environment", "max_turns": 1}}


@pytest.fixture
def task(tmp_path, tiny_model):
    settings = {"workflow": WORKFLOW, "eval": {"samples": 2, "temperature": 1, "limit": 3}}
    return write_task(tmp_path, tiny_model, rewards=CODE, **settings)


def test_breakpoints_stop_one_at_a_time_in_this_process_and_the_scores_are_the_same(task, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert main(["eval", str(task), "--output", str(plain := task.with_name("plain"))]) == 0
    capsys.readouterr()
    stops, at_the_prompt = [], threading.Lock()

    def debugger():
        stops.append((sys._getframe(1).f_code.co_name, sys._getframe(1).f_locals["n"], at_the_prompt.locked()))
        with at_the_prompt:
            time.sleep(0.02)

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    timeouts = [f"{key}=0.001" for key in ("rollout.timeout", "rollout.reward_timeout", "workflow.args.timeout")]
    assert main(["eval", str(task), "--debug", "--output", str(task.with_name("debug")), *timeouts]) == 0
    assert lines(task.with_name("debug")) == lines(plain) and sum("error" in line for line in lines(plain)) == 2
    rows = (0, 1, 1, 1, 2)  # a row that fails is tried three times
    assert stops == [stop for n in rows for stop in [("reset", n, False)] * 2 + [("vowels", [n, n], False)]]
    assert "in vowels\n    return [1 / (n[0] - 1)" in capsys.readouterr().err


def test_episodes_that_are_scored_jointly_do_not_wait_for_each_other_s_turn():
    class Workflow:
        async def arun_episode(self, engine, data):
            return await scored_jointly(asyncio.sleep(0, engine), score)

    async def score(results):
        scored.append(results)

    async def group():
        workflow = OneAtATime(Workflow())
        with one_group(2):
            return await asyncio.wait_for(asyncio.gather(*(workflow.arun_episode(x, {}) for x in "ab")), PATIENCE)

    scored = []
    assert asyncio.run(group()) == ["a", "b"] and scored == [["a", "b"]]


@pytest.mark.slow
@pytest.mark.parametrize("continues", [0, 2], ids=["in an environment", "in a reward"])
def test_pdb_has_the_terminal_and_its_quit_ends_the_command(task, continues):
    terminal, theirs = pty.openpty()
    command = [sys.executable, "-m", "realsys", "eval", task, "--debug"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)

    def read_until(text):
        output = b""
        while text not in output:
            assert select.select([terminal], [], [], PATIENCE)[0], output
            output += os.read(terminal, 1 << 16)
        return output.decode()

    try:
        assert str(task.with_name("rewards.py")) in read_until(b"(Pdb) ")
        for typed in ["continue"] * continues + ["p __import__('os').getpid()"]:
            os.write(terminal, f"{typed}\n".encode())
            output = read_until(b"(Pdb) ")
        assert str(process.pid) in output
        os.write(terminal, b"quit\n")
        read_until(b"ended in the debugger")
        assert process.wait(PATIENCE) == 1
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(theirs)
