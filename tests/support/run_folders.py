"""Run folders and checkpoints that are made without training."""

import json
import tarfile
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from realsys.runs.folder.checkpoints import Checkpoints

FILES = ("model.safetensors", "config.json", "chat_template.jinja", "trainer/optimizer.safetensors")


def save_step(run_dir, step, keep=2, final=False):
    def tensors(folder):
        (folder / "trainer").mkdir()
        for name in FILES:
            if name.endswith(".safetensors"):
                save_file({"weight": numpy.full(1000, step + 0.1)}, folder / name)
            else:
                (folder / name).write_text(json.dumps({"step": step}))

    checkpoints = Checkpoints(run_dir)
    checkpoints.save({"step": step, "ledger": None, "recent": []}, tensors, keep)
    if final:
        checkpoints.finish(step, {"steps": step, "epochs": None})
    return Path(run_dir, "checkpoints", f"step_{step}")


def zero_second_half(path):
    with open(path, "r+b") as file:
        size = path.stat().st_size
        file.seek(size // 2)
        file.write(bytes(size - size // 2))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unpack_format_1(folder):
    """The task that runs/format_1/make.py packed: stopped at step 4 of 8, with checkpoints 2 and 4. Returns its run."""
    with tarfile.open(Path(__file__).parents[1] / "runs/format_1/stopped_run.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "task/run"
