"""A run, as its controller sees it: check the inputs, take the folder, start the workers, and follow the master."""

import os
from collections.abc import Iterable
from pathlib import Path

import yaml

from realsys.control.controller import Controller
from realsys.control.errors import WorkerDied
from realsys.launch.resources import memory_backed_folder
from realsys.runs.config import Job, RunConfig
from realsys.runs.config_file import ConfigSource, load_config
from realsys.runs.crew import worker_groups
from realsys.runs.folder import RunFolder
from realsys.runs.peers import MASTER, RunFailed
from realsys.runs.preflight import Inputs, check_inputs
from realsys.runs.progress import Display, say
from realsys.runs.status import StatusFile

# Three versions are kept and a fourth is written, perhaps in float32 from a model that is stored in 16 bits.
WEIGHTS_ROOM = 8


def train(config: ConfigSource, overrides: Iterable[str] = (), *, fresh: bool = False, dry_run: bool = False) -> Path:
    """Train as `config` says, which is a YAML file or a dict; or resume that run. Returns the run's folder.

    `overrides` are `key=value` strings. A failure raises RealsysError.
    """
    run = load_config(config, overrides)
    inputs, folder = check_inputs(run), RunFolder(run.run_dir)
    if dry_run:
        folder.check(inputs.digests, fresh)
        say(yaml.safe_dump(run.plain() | {"name_store": run.name_store and "(given)"}, sort_keys=False))
        say(f"# The config, the model's files, the reward and {sum(inputs.rows.values())} rows are in order.")
        return folder.path
    with folder.held():
        folder.check(inputs.digests, fresh)
        if fresh and (aside := folder.set_aside()):
            say(f"the run before is now in {aside}")
        if (step := folder.checkpoints.finished_at(run.trainer.goal)) is not None:
            say(f"this run has already finished, at step {step}. The model is in {folder.checkpoints.final}")
            say("To go on, raise trainer.steps or trainer.epochs; to start again, add --fresh")
            return folder.path
        for change in folder.begin(run, inputs.digests):
            say(f"changed since the run last started: {change}")
        say(f"training {run.model} on {inputs.rows['train']} prompts, in {folder.path}")
        status = StatusFile(folder.path)
        try:
            _conduct(run, inputs, status)
        except BaseException as error:
            status.update(state="failed" if isinstance(error, Exception) else "stopped", error=str(error) or None)
            raise
        status.update(state="finished")
    return folder.path


def _conduct(run: RunConfig, inputs: Inputs, status: StatusFile) -> None:
    trial, logs = os.urandom(6).hex(), Path(run.run_dir, "logs")
    with (
        Display(run) as display,
        Controller(
            "train", trial, name_store=run.name_store, interface=run.network.interface, log_dir=logs
        ) as controller,
    ):
        controller._on_change = lambda rows: status.update(workers=rows)
        size = sum(path.stat().st_size for path in Path(inputs.model_folder).iterdir() if path.is_file())
        weights = controller._launcher.scratch_folder(memory_backed_folder(WEIGHTS_ROOM * size))
        job = Job(run=run, model_folder=inputs.model_folder, weights_folder=weights, digests=inputs.digests)
        controller.start(worker_groups(job))
        news = {"kind": "started"}
        while news["kind"] != "finished":
            try:
                news = controller.request(MASTER, "news", timeout=None)
            except WorkerDied:
                controller.wait(groups="master_worker")  # raises with the failure that came first
                raise
            if news["kind"] == "failed":
                raise RunFailed(news["reason"])
            display.show(**news)
            if news["kind"] in ("place", "step"):
                status.update(state="running", step=news.get("metrics", news)["step"], steps=display.steps)
