"""Whether a run that a signal has stopped puts its Slurm job back in the queue."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from realsys.errors import ConfigError, RealsysError
from realsys.launch.signals import Signalled
from realsys.launch.slurm import JOB_VARIABLE, job_fields, scontrol
from realsys.protocol import RunFailed
from realsys.runs.folder.checkpoints import Checkpoints
from realsys.runs.status import read_status
from realsys.terminal import say

TIME_LIMIT_SIGNAL = signal.SIGUSR1  # as in `#SBATCH --signal=B:USR1@300`


def began_in_this_job(run_dir: Path) -> bool:
    """Whether this job was requeued, and an earlier attempt of it has run in that folder."""
    with contextlib.suppress(ConfigError, KeyError):
        return "SLURM_RESTART_COUNT" in os.environ and read_status(run_dir)["slurm_job"] == os.environ[JOB_VARIABLE]
    return False


@contextlib.contextmanager
def requeuing(checkpoints: Checkpoints) -> Iterator[None]:
    """Requeue the job if the block is stopped for its time limit or a preemption. A failure never requeues it."""
    before = _latest_write(checkpoints)
    try:
        yield
    except Signalled as stop:
        _requeue_if_due(
            stop.number, checkpoints.latest_step(), progressed=_latest_write(checkpoints) not in (None, before)
        )
        raise


def _latest_write(checkpoints: Checkpoints) -> int | None:
    """When the latest trained step was checkpointed. Steps can't be compared, since `--fresh` starts them again."""
    latest = checkpoints.latest()
    return latest.stat().st_mtime_ns if latest and checkpoints.latest_step() else None


def _requeue_if_due(number: int, step: int, progressed: bool) -> None:
    try:
        job = job_fields()
    except RealsysError as error:
        return say(f"warning: the job is not requeued, since {error}")
    preempted = job.get("PreemptTime", "None") != "None"
    # A job that is not running any more has been cancelled, or Slurm is requeuing it already.
    if job.get("JobState") != "RUNNING" or not (preempted or number == TIME_LIMIT_SIGNAL):
        return
    if job.get("BatchFlag") == "0" or job.get("Requeue") == "0":
        return say("the job can't be requeued: that needs `sbatch --requeue`")
    if not progressed and not preempted:
        raise RunFailed(
            "the job's time ran out before it had checkpointed a new step. It is not requeued, since the next attempt "
            "would get no further. Raise sbatch's --time"
        )
    # Slurm signals this process as soon as it requeues the job, so say it first.
    cause = "the job was preempted" if preempted else "the job's time is nearly up"
    say(f"{cause}. Requeuing it, to resume from step {step}")
    try:
        scontrol("requeue", "Incomplete")  # `Incomplete` keeps it from reviving a job that was cancelled just now
    except RealsysError as error:
        say(f"warning: {error}")
