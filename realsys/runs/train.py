"""A run, as its controller sees it: check the inputs, take the folder, start the workers, and follow the master."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from realsys.config import EXTERNAL_START_SECONDS, Job, RunConfig
from realsys.config.devices import Devices, plan_devices
from realsys.config.file import ConfigSource, filled_in, read_config
from realsys.config.plan import Plan
from realsys.control.controller import SECRET_FOLDER_PREFIX, Controller, SlurmController, make_controller
from realsys.errors import ConfigError, RealsysError
from realsys.launch.ray_cluster import survey_nodes
from realsys.launch.resources import memory_backed_folder
from realsys.launch.run_code import taking_snapshot
from realsys.launch.signals import Signalled, StopHandler, stop_on_signals
from realsys.launch.slurm import job_nodes
from realsys.launch.streams import guarded_streams
from realsys.memory.entry_points import plan_run
from realsys.models.host_files import model_bytes, servers_on_this_host, share_of_ranks_on_this_host, weights_room
from realsys.models.outline import outline
from realsys.protocol import ALWAYS, MASTER, News, NewsReply, RunFailed, RunStopped
from realsys.runs.device_survey import survey_cluster, survey_locally
from realsys.runs.dry_run import print_dry_run
from realsys.runs.folder.checkpoints import Checkpoints, read_state
from realsys.runs.folder.history import History
from realsys.runs.folder.integrity import by_checksums
from realsys.runs.folder.run_folder import RunFolder
from realsys.runs.folder.timeline import Timeline
from realsys.runs.full_disk import explain_full_disk
from realsys.runs.monitor import RunMonitor
from realsys.runs.preflight import Inputs, check_inputs
from realsys.runs.progress import Display
from realsys.runs.replay.replay import Replay
from realsys.runs.requeue import began_in_this_job, requeuing
from realsys.runs.status import StatusFile
from realsys.runs.trackers import Trackers
from realsys.runs.unused_settings import check_for_training, unused_settings
from realsys.runs.worker_groups import worker_groups
from realsys.terminal import say

EXPORTS_ROOM = 6  # model sizes per external server: two exports, each with an untied head


@taking_snapshot()
def train(config: ConfigSource, overrides: Iterable[str] = (), *, fresh: bool = False, dry_run: bool = False) -> Path:
    """Train as `config` says, which is a YAML file or a dict; or resume that run. Returns the run's folder.

    `overrides` are `key=value` strings. A failure raises RealsysError, and so does a stop by a signal or command.
    """
    with guarded_streams(), _stopped_by_signals() as signals:
        return _train(config, overrides, fresh, dry_run, signals)


def _train(config: ConfigSource, overrides: Iterable[str], fresh: bool, dry_run: bool, signals: StopHandler) -> Path:
    run = read_config(config, overrides)
    if run.replay_of and dry_run:
        raise ConfigError("--dry-run does not apply to a replay, which has no prompts or servers to show")
    run = run if run.replay_of else filled_in(run)  # a replay needs few of the secrets, and fills those in itself
    check_for_training(run)
    if run.launcher != "slurm" or dry_run:
        return _train_run(run, fresh, dry_run, signals)
    job_nodes()  # fail outside a job, before the folder is touched
    with requeuing(Checkpoints(run.run_dir)):
        return _train_run(run, fresh, dry_run, signals)


def _train_run(run: RunConfig, fresh: bool, dry_run: bool, signals: StopHandler) -> Path:
    folder, replay = RunFolder(run.run_dir), Replay(run, fresh) if run.replay_of else None
    inputs = replay.inputs if replay else check_inputs(run, dry_run, earlier=folder.earlier_run(run, fresh))
    for line in () if replay else unused_settings(run, inputs.first_rows):
        say(f"# warning: {line}" if dry_run else f"warning: {line}")  # a dry run's output is a config
    if dry_run:
        folder.check(run, inputs.digests, fresh)
        print_dry_run(run, inputs, folder.trained_dtype(fresh))
        return folder.path
    with folder.held():
        if fresh and began_in_this_job(folder.path):
            say("the job has been requeued, so the run resumes in spite of --fresh")
            fresh = False
        folder.check(run, inputs.digests, fresh)
        if fresh and (aside := folder.set_aside()):
            say(f"the run before is now in {aside}")
        # Several ranks will read every file between them, which is much faster than this host alone.
        by_ranks = run.workers["model_worker"].count > 1 and folder.checkpoints.finished_at(run.trainer.goal) is None
        folder.checkpoints.recover(by_checksums(trust_mtime=by_ranks))
        if (step := folder.checkpoints.finished_at(run.trainer.goal)) is not None:
            say(f"this run has already finished, at step {step}. The model is in {folder.checkpoints.final}")
            if not replay:
                say("To go on, raise trainer.steps or trainer.epochs; to start again, add --fresh")
            return folder.path
        if parent := folder.parent:
            say(f"branching from {parent.folder}, at step {parent.step}")
        for change in folder.begin(run, inputs.digests):
            say(f"changed since {'the parent run' if parent else 'the run last started'}: {change}")
        inputs = inputs._replace(function_rows=folder.keep_rows(inputs.function_rows))
        say(f"training {run.model} on {inputs.rows['train']} prompts, in {folder.path}")
        for line in replay.introduction() if replay else ():
            say(line)
        status, timeline = StatusFile(folder.path), Timeline(folder.path)
        try:
            with Trackers(run) as trackers, _recording_last_steps(folder, trackers):
                _run_workers(replay.run if replay else run, inputs, status, timeline, trackers, signals)
            status.update(state="finished", waiting=[])
        except (RunStopped, Signalled, KeyboardInterrupt) as stop:
            step = folder.checkpoints.latest_step()
            cause = RunStopped(str(stop) or "Ctrl-C") if not isinstance(stop, RunStopped) else stop
            stop.add_note(f"{cause}. The same command resumes from step {step}")
            status.update(state="stopped", step=step, waiting=[])
            raise
        except Exception as error:
            places: dict[str, str | Path] = {"the run": folder.path, "new weights": "/dev/shm"}
            places["temporary files"] = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
            advice = explain_full_disk(error, places, folder.checkpoints.latest_step)
            status.update(state="failed", error=advice or str(error))
            if advice:
                raise RunFailed(advice) from None
            raise
        finally:
            timeline.note("end", state=status.current["state"])
    for line in replay.outcome() if replay else ():
        say(line)
    return folder.path


@contextlib.contextmanager
def _recording_last_steps(folder: RunFolder, trackers: Trackers) -> Iterator[None]:
    """A run that ends early may have checkpointed up to two steps that the master had not yet recorded."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError, ConfigError):  # as on a full disk; a resume then records them
            if latest := folder.checkpoints.latest():
                for line in History(folder.path).complete(read_state(latest)["recent"]):
                    trackers.show({"kind": "step", "metrics": line})
        raise


def _run_workers(
    run: RunConfig, inputs: Inputs, status: StatusFile, timeline: Timeline, trackers: Trackers, signals: StopHandler
) -> None:
    controller = _make_controller(run)
    with controller, contextlib.ExitStack() as leaving, Display(run) as display:
        leaving.callback(signals.stopping)  # from then on, a signal must not cut the last checkpoint short
        monitor = RunMonitor(controller, run, status, timeline)
        devices = plan_devices(run, controller.gpus())
        if not run.servers and not run.replay_of:
            say("no generation server starts, since nothing is sampled or evaluated")
        if devices.unused:
            say(devices.warning)
        if devices.colocated:
            sleeping = ", which sleep during a step" if devices.colocated_servers else ""
            say(f"the trainer shares its GPUs with the servers{sleeping}")
        external = run.server.backend != "builtin"
        exporting = servers_on_this_host(run, on_gpus=bool(devices.gpus.get("generation_server"))) if external else 0
        share = share_of_ranks_on_this_host(run, on_gpus=bool(devices.gpus.get("model_worker")))
        room = weights_room(inputs.model_folder, share) + EXPORTS_ROOM * exporting * model_bytes(inputs.model_folder)
        weights = controller.scratch_folder(memory_backed_folder(room))
        plan = _plan_memory(run, inputs, devices, controller)
        job = Job(
            run=run.with_plan(plan),
            model_folder=inputs.model_folder,
            weights_folder=weights,
            digests=inputs.digests,
            context=0 if run.servers else outline(inputs.model_folder).with_context(run.server.max_context).context,
            function_rows=inputs.function_rows,
            named_folders=inputs.named_folders,
            colocated_servers=devices.colocated_servers,
            plan=plan,
        )
        try:
            controller.start(worker_groups(job, devices), EXTERNAL_START_SECONDS if external else 600)
            monitor.watch()
            status.update(state="running")
            for news in _news(controller, timeline):
                display.show(news)
                trackers.show(news)
                if news["kind"] == "step":
                    monitor.stepped(display.step)
                status.update(step=display.step, steps=display.steps)
        except RealsysError as error:
            # The master has gone because the run is ending. The user needs the first cause.
            cause = monitor.verdict or error
            if not isinstance(cause, RunFailed | RunStopped):
                controller.stop()
                cause = controller.supervisor.failure or cause
            raise cause from None


def _plan_memory(run: RunConfig, inputs: Inputs, devices: Devices, controller: Controller) -> Plan:
    if isinstance(controller, SlurmController):
        survey = survey_cluster(run, devices, controller.survey())
    elif run.launcher == "ray":
        import ray  # the controller has joined the cluster

        survey = survey_cluster(run, devices, survey_nodes(ray))
    else:
        survey = survey_locally(run, devices)
    folder = RunFolder(run.run_dir)
    decision = plan_run(
        run,
        outline(inputs.model_folder),
        inputs.prompt_tokens,
        survey,
        folder.trained_dtype(),
        inputs.rows.get("eval", 0),
        inputs.named_folders,
    )
    folder.record_dtype(decision.plan.dtype)
    say("\n".join(decision.lines))
    return decision.plan


def _make_controller(run: RunConfig) -> Controller:
    trial = os.urandom(6).hex()
    if run.has_external_workers:  # a predictable name, since whoever starts them must pass it
        trial = re.sub(r"^\W|[^\w.-]", "_", Path(run.run_dir).name)
        say(f"external workers join with --experiment-name train --trial-name {trial}")
    options: dict[str, Any] = {"name_store": run.name_store, "interface": run.network.interface}
    options["log_dir"] = Path(run.run_dir, "logs")
    options["heartbeat_timeout"] = run.watchdog.heartbeat_timeout
    if run.launcher == "ray":
        return make_controller("ray", "train", trial, **options, **run.ray.model_dump())
    if run.launcher == "slurm":
        for stale in Path(run.run_dir).glob(f"{SECRET_FOLDER_PREFIX}*"):  # of a job that Slurm has killed
            shutil.rmtree(stale, ignore_errors=True)
        return make_controller("slurm", "train", trial, shared_folder=run.run_dir, **options)
    return make_controller("zmq", "train", trial, **options)


def _news(controller: Controller, timeline: Timeline) -> Iterator[News]:
    """Yield the master's events until the run has finished, and add their spans to the timeline."""
    reached = 0
    while True:
        reply: NewsReply = controller.request(MASTER, "news", timeout=None, retries=ALWAYS)
        news, spans = reply["news"], reply["spans"]
        timeline.add(spans)
        reached = max([reached, *(span["step"] for span in spans if span["kind"] == "train")])
        if news["kind"] == "position" and news["step"] < reached:
            timeline.note("rollback", step=(reached := news["step"]))
        if news["kind"] == "failed":
            raise RunFailed(news["reason"])
        yield news
        if news["kind"] == "finished":
            return


@contextlib.contextmanager
def _stopped_by_signals() -> Iterator[StopHandler]:
    """Leaving the controller's block interrupts the workers, and the trainer checkpoints as it ends."""
    try:
        with stop_on_signals() as signals:
            yield signals
    except Signalled as signalled:
        stop = RunStopped(str(signalled))
        for note in getattr(signalled, "__notes__", []):
            stop.add_note(note)
        raise stop from None
