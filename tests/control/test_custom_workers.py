"""The ways to name a worker's class and give it settings, and the mistakes that users make with them."""

import asyncio
import importlib

import pydantic
import pytest

import realsys
from realsys import Worker, WorkerFailed, WorkerGroup, command, load_worker, make_controller
from realsys.control.errors import MessageError
from realsys.errors import ConfigError
from support.control import finished, probes
from support.control_workers import Counter

TYPED = """
from __future__ import annotations
import pydantic
from realsys import Worker, command

class Settings(pydantic.BaseModel, extra="forbid"):
    rate: float
    label: str = "none"

class Typed(Worker):
    def configure(self, config: Settings):
        self.config = config

    @command
    def describe(self):
        return repr(self.config)
"""

SCRIPT = """
from realsys import Worker, WorkerGroup, command, make_controller

class Greeter(Worker):
    @command
    def greet(self):
        return "hello"

def main():
    with make_controller("zmq", "exp", "trial") as controller:
        controller.start([WorkerGroup("w", Greeter)])
        print(controller.request("w/0", "greet"))
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_a_class_is_named_in_four_ways(control, tmp_path, monkeypatch):
    write(tmp_path / "jobs" / "neighbour.py", "from support.control_workers import Counter")
    write(tmp_path / "jobs" / "math.py", "import math, neighbour\nmath.pi\nclass Job(neighbour.Counter): pass")
    package = tmp_path / "site" / "their_package-1.0.dist-info"
    write(tmp_path / "site" / "their_package.py", "from support.control_workers import Counter")
    write(package / "METADATA", "Name: their-package\nVersion: 1.0\n")
    write(package / "entry_points.txt", "[realsys.workers]\ntheirs = their_package:Counter\n")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.chdir(tmp_path)
    ways = ["support.control_workers:Counter", "jobs/math.py:Job", "theirs", Counter]
    controller = control(*(WorkerGroup(f"g{n}", way, config={"start": n}) for n, way in enumerate(ways)))
    assert list(controller.group_request("add", {"n": 1}).values()) == [1, 2, 3, 4]
    assert load_worker("theirs") is Counter


def test_a_config_is_typed_and_settings_can_differ_by_worker(control, tmp_path):
    class Given(pydantic.BaseModel):
        rate: str = "0.5"

    spec = f"{write(tmp_path / 'typed.py', TYPED)}:Typed"
    controller = control(
        WorkerGroup("typed", spec, 2, Given(), worker_config={1: {"label": "own"}}),
        probes(count=2, env={"COLOUR": "red"}, worker_env={1: {"COLOUR": 7}}),
    )
    assert list(controller.group_request("describe", worker_regex="typed/.*").values()) == [
        "Settings(rate=0.5, label='none')",
        "Settings(rate=0.5, label='own')",
    ]
    assert controller.group_request("getenv", {"name": "COLOUR"}, worker_regex="w/.*") == {"w/0": "red", "w/1": "7"}
    with pytest.raises(WorkerFailed, match="does not fit Settings: unknown key 'rat'; did you mean 'rate'"):
        controller.start([WorkerGroup("misspelt", spec, config={"rat": 1})])


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import no_such_module", r"(?s)ModuleNotFoundError: No module named 'no_such_module'.*job.py\", line 1"),
        ("class Job: pass", "is not a subclass of realsys.Worker"),
        ("import os; os.abort()", r"(?s)killed by SIGABRT.*job.py\", line 1"),
    ],
)
def test_a_class_that_fails_to_import_is_reported_with_its_worker(control, tmp_path, monkeypatch, source, complaint):
    monkeypatch.chdir(tmp_path)  # for a core file
    with pytest.raises(WorkerFailed, match=complaint) as caught:
        control(probes(), WorkerGroup("job", f"{write(tmp_path / 'job.py', source)}:Job"))
    assert str(caught.value).startswith("job/0 failed: ")


def test_a_worker_class_may_be_defined_in_the_script_that_starts_it(python, tmp_path):
    guarded = python(write(tmp_path / "guarded.py", f"{SCRIPT}\nif __name__ == '__main__':\n    main()"))
    unguarded = python(write(tmp_path / "unguarded.py", f"{SCRIPT}\nmain()"))
    assert finished(guarded) == (0, "hello\n", "")
    code, _, errors = finished(unguarded)
    assert code == 1
    assert "put that code under `if __name__ == '__main__':`" in errors


def test_a_class_that_no_other_process_can_import_is_refused_with_a_hint(control, python):
    class Local(Worker):
        pass

    with pytest.raises(ConfigError, match=r"inside a function.*'my_workers\.py:Local'"):
        control(WorkerGroup("w", Local))
    assert "in a notebook or an interactive session" in finished(python("-c", f"{SCRIPT}\nmain()"))[2]


def test_a_controller_works_inside_a_running_event_loop(control):
    async def cell():
        with control(WorkerGroup("w", Counter, config={"start": 1})) as controller:
            return controller.request("w/0", "add", {"n": 1}), await controller.arequest("w/0", "add", {"n": 1})

    assert asyncio.run(cell()) == (2, 3)


def test_a_mistake_in_a_group_is_refused_before_anything_is_spawned(control):
    controller = control()
    for group, complaint in [
        (WorkerGroup("x", "rollout_workr"), "did you mean 'rollout_worker'"),
        (WorkerGroup("x", "missing.py:Job"), "there is no file"),
        (WorkerGroup("x", dict), "not a subclass"),
        (probes("x", config={"a": object()}), "can't be sent"),
        (probes(), "two groups named 'w'"),
    ]:
        with pytest.raises((ConfigError, MessageError), match=complaint):
            controller.start([probes(), group])
    assert controller.status() == {}


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: probes("a/b"), "can't be a group's name"),
        (lambda: probes(count=-1), "whole number"),
        (lambda: probes(on_failure="restrat"), "did you mean 'restart'"),
        (lambda: probes(worker_config={"0": {}}), "worker_config of w takes worker indices"),
        (lambda: make_controller("zmq", "a/b", "trial"), "can't be an experiment's name"),
        (lambda: make_controller("zmq", "exp", "trial", heartbeat_timeout=0), "heartbeat_timeout must be above 0"),
        (lambda: make_controller("grpc", "exp", "trial"), "'zmq'"),
    ],
)
def test_a_bad_setting_is_refused(mistake, complaint):
    with pytest.raises(ConfigError, match=complaint):
        mistake()


def test_a_mistake_in_a_class_is_refused_where_it_is_defined():
    def start(self):
        pass

    async def poll(self):
        pass

    with pytest.raises(TypeError, match="'start' can't be a command"):
        command(start)
    with pytest.raises(TypeError, match="use AsyncWorker"):
        type("Job", (Worker,), {"poll": poll})


def test_the_framework_imports_nothing_heavy(python):
    script = "import sys, realsys.run_worker; realsys.make_controller; print(*sys.modules)"
    loaded = set(finished(python("-c", script))[1].split())
    assert "realsys.control.controller" in loaded
    assert not loaded & {"torch", "transformers", "ray", "numpy", "pydantic", "redis", "realsys.runs"}


def test_the_public_names_can_be_imported():
    assert realsys.WORKER_TYPES == (
        "generation_server",
        "gserver_manager",
        "model_worker",
        "master_worker",
        "rollout_worker",
    )
    assert all(getattr(realsys, name) for name in dir(realsys) if name != "train")
    assert realsys.run_worker is importlib.import_module("realsys.run_worker")
