"""Every worker runs the code that its group started with, whatever becomes of the files."""

import os
import shutil
import signal
import sys

import pytest

from realsys import RemoteError, WorkerGroup, snapshot
from realsys.launch.run_code import receiving_snapshot, taking_snapshot
from realsys.loading import load_object
from support.control import running, until

FILES = {
    "project/job.py": """
import importlib, pathlib, sys
import realsys
import sibling
sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / "lib"))

class Job(realsys.Worker):
    @realsys.command
    def versions(self):
        import late, outside
        from package.inner import deep
        from space.of import names
        computed = importlib.import_module("plug" + "in")
        return sorted({"old", *(each.VERSION for each in (sibling, late, outside, deep, names, computed))})

    @realsys.command
    def file(self):
        return sibling.__file__

    @realsys.command
    def fail(self):
        raise LookupError("the old line")
""",
    "project/package/__init__.py": "",
    "project/package/inner/__init__.py": "",
    "project/package/inner/deep.py": "from ..base import VERSION",
    **dict.fromkeys(["project/sibling.py", "project/late.py", "project/plugin.py"], "VERSION = 'old'"),
    **dict.fromkeys(["project/package/base.py", "project/space/of/names.py", "lib/outside.py"], "VERSION = 'old'"),
}


def write(folder, files, version="old"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("old", version))


def test_replaced_and_added_workers_run_the_first_code_after_an_edit_and_a_deletion(control, tmp_path):
    write(root := tmp_path / "code", FILES)
    controller = control(WorkerGroup("w", f"{root}/project/job.py:Job", on_failure="restart"))
    write(root, FILES, "new")
    assert controller.request("w/0", "versions") == ["old"]
    os.kill(controller.status()["w/0"].pid, signal.SIGKILL)
    running(controller, "w/0", 1)
    controller.start([WorkerGroup("later", f"{root}/project/job.py:Job")])
    assert controller.request("later/0", "versions") == ["new"]
    shutil.rmtree(root)
    controller.scale("w", 2)
    for name in ("w/0", "w/1"):
        assert controller.request(name, "versions") == ["old"]
        assert controller.request(name, "file") == f"{root}/project/sibling.py"
        with pytest.raises(RemoteError) as caught:
            controller.request(name, "fail")
        assert f'{root}/project/job.py", line' in caught.value.traceback
        assert 'raise LookupError("the old line")' in caught.value.traceback


def test_external_workers_are_sent_the_code(control, python, tmp_path):
    files = {name: text.replace(", outside", ", late as outside", 1) for name, text in FILES.items()}
    files["project/sibling.py"] += f"\nopen({str(tmp_path / 'imported')!r}, 'w').close()"
    store, spec = (tmp_path / "names").as_uri(), f"{tmp_path}/code/project/job.py:Job"

    def by_hand(name):
        flags = f"--worker-type {spec} --experiment-name exp --trial-name trial --worker-name {name}"
        python("-m", "realsys.run_worker", *flags.split(), env={"REALSYS_NAME_STORE": store})

    write(tmp_path / "code", files, "earlier")
    by_hand("w/0")
    until((tmp_path / "imported").exists)
    write(tmp_path / "code", files)
    controller = control(WorkerGroup("w", spec, external=True, on_failure="restart"))
    assert controller.request("w/0", "versions") == ["old"]
    shutil.rmtree(tmp_path / "code")
    os.kill(controller.status()["w/0"].pid, signal.SIGKILL)
    until(lambda: controller.status()["w/0"].restarts)
    by_hand("w/0")
    running(controller, "w/0", 1)
    assert controller.request("w/0", "versions") == ["old"]


def test_a_snapshot_stays_small_beside_an_environment_and_data(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_NEARBY_FILES", 5)
    files = {"reward.py": "def f():\n    import z.y.far", "z/y/far.py": "", "secret.env": "", "env/pyvenv.cfg": ""}
    files |= {"env/bin/tool.py": "", ".venv/site.py": ""} | {f"samples/s{n}.py": "" for n in range(50)}
    write(work := tmp_path / "work", files)
    code = snapshot.CodeSnapshot(str(tmp_path / "copy"))
    code.add([f"{work}/reward.py", "json", "pytest", "realsys.errors"])
    kept = {name for name in files if code.has(f"{work}/{name}")}
    assert kept == {"reward.py", "z/y/far.py", *(f"samples/s{n}.py" for n in (0, 1, 10, 11))}
    assert code.imported() == [f"{work}/reward.py", f"{work}/z/y/far.py"]


def test_a_module_spec_loads_on_a_host_without_the_files(tmp_path, monkeypatch):
    write(work := tmp_path / "work", {"graders_1/__init__.py": "", "graders_1/sums.py": "VERSION = 'old'"})
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(work)
    with taking_snapshot() as code:
        code.add(["graders_1.sums"])
        files = code.pack()
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(work)
    with receiving_snapshot(files):
        assert load_object("graders_1.sums:VERSION") == "old"
    assert snapshot.VARIABLE not in os.environ and not os.path.exists(code.folder)


def test_code_that_a_reward_writes_and_imports_is_read_anew(tmp_path, monkeypatch):
    reward = """
import importlib, pathlib, sys
def run(text):
    pathlib.Path(__file__).with_name("written_1.py").write_text(text)
    importlib.invalidate_caches()
    sys.modules.pop("written_1", None)
    return importlib.import_module("written_1").VALUE
"""
    write(tmp_path, {"reward.py": reward})
    monkeypatch.setattr(sys, "path", sys.path[:])
    with taking_snapshot() as code:
        code.add([f"{tmp_path}/reward.py"])
        run = load_object(f"{tmp_path}/reward.py:run")
        assert [run("VALUE = 1"), run("VALUE = 22")] == [1, 22]
