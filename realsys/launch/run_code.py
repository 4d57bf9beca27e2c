"""The owner of a snapshot of the user's code: the run that takes it, or an external worker that is sent it."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from realsys.launch.local import LocalLauncher
from realsys.snapshot import Snapshot, using

# Not taken from the environment: a run that a worker starts has code of its own.
run_snapshot: ContextVar[Snapshot | None] = ContextVar("run_snapshot", default=None)


@contextlib.contextmanager
def one_code() -> Iterator[Snapshot]:
    """Code that is checked within the block is the code that its workers run."""
    with _scratch_snapshot() as snapshot, using(snapshot):
        token = run_snapshot.set(snapshot)
        try:
            yield snapshot
        finally:
            run_snapshot.reset(token)


@contextlib.contextmanager
def received_code(files: Mapping[bytes, bytes]) -> Iterator[Snapshot]:
    with _scratch_snapshot() as snapshot:
        snapshot.unpack(files)
        with using(snapshot):
            yield snapshot


@contextlib.contextmanager
def _scratch_snapshot() -> Iterator[Snapshot]:
    with contextlib.closing(LocalLauncher()) as launcher:
        yield Snapshot(launcher.scratch_folder())
