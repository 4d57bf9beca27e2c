"""The lifetime of a snapshot of the user's code: in the run that takes it, or an external worker that receives it."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from realsys.launch.local import shared_launcher
from realsys.snapshot import CodeSnapshot, using

# Not read from the environment, because a run that is started inside a worker needs its own snapshot.
run_snapshot: ContextVar[CodeSnapshot | None] = ContextVar("run_snapshot", default=None)


@contextlib.contextmanager
def taking_snapshot() -> Iterator[CodeSnapshot]:
    """Use one snapshot throughout the block, so that workers run exactly the code that was validated in it."""
    with shared_launcher().temporary_folder() as folder, using(snapshot := CodeSnapshot(folder)):
        token = run_snapshot.set(snapshot)
        try:
            yield snapshot
        finally:
            run_snapshot.reset(token)


@contextlib.contextmanager
def receiving_snapshot(files: Mapping[bytes, bytes]) -> Iterator[CodeSnapshot]:
    with shared_launcher().temporary_folder() as folder:
        snapshot = CodeSnapshot(folder)
        snapshot.unpack(files)
        with using(snapshot):
            yield snapshot
