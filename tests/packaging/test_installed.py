"""What a user installs is whole, and trains where the checkout can't be imported."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support.runs import lines

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = {"realsys": "realsys", "workers": "realsys_workers"}


def call(*argv, cwd):
    # A git hook's variables would point git at the checkout.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked(*folders):
    names = call("git", "ls-files", "-z", *folders, cwd=ROOT).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def shipped():
    return {f"{package}{name.removeprefix(folder)}" for folder, package in PACKAGES.items() for name in tracked(folder)}


@pytest.fixture
def source(tmp_path):
    """A copy, since what an earlier build left in the checkout would hide a file that setup.py forgets."""
    for name in tracked():
        (copy := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    return tmp_path / "source"


def package(source, form):
    """What pip is given."""
    if form == "git":
        git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for step in ("init", "add --force .", "commit --message source"):
            call(*git, *step.split(), cwd=source)
        return f"git+{source.as_uri()}"
    call(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{form}('../dist')", cwd=source)
    (built,) = (source.parent / "dist").iterdir()
    return built


def make_environment(folder):
    """It borrows this one's packages, all but realsys. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    (borrowed := folder / "borrowed").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "realsys" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(str(borrowed))
    return site


def test_the_wheel_has_every_file_of_the_packages_and_no_other(source):
    with zipfile.ZipFile(package(source, "wheel")) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == shipped()
    assert "realsys/py.typed" in names


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_trains_once_installed(form, source, tmp_path, tiny_model):
    from support.tiny import write_task

    site, programs = make_environment(tmp_path / "env"), tmp_path / "env" / "bin"
    pip = [programs / "python", "-m", "pip", "install", "--no-index", "--no-deps", "--no-cache-dir"]
    call(*pip, "--no-build-isolation", package(source, form), cwd=tmp_path)
    shutil.rmtree(source)
    assert {name for name in shipped() if not (site / name).is_file()} == set()

    (task := tmp_path / "task").mkdir()
    for name in PACKAGES.values():
        found = call(programs / "python", "-c", f"import {name}; print({name}.__file__)", cwd=task)
        assert Path(found.strip()).is_relative_to(site)
    call(programs / "realsys", "train", write_task(task, tiny_model), cwd=task)
    assert [line["step"] for line in lines(task / "run" / "metrics.jsonl")] == [1, 2, 3, 4]
    assert (task / "run" / "final" / "model.safetensors").is_file()
