"""Loads a worker's class from its type name or spec, and makes a spec from a class."""

import os
import sys

from realsys.control.worker import AsyncWorker, Worker
from realsys.errors import ConfigError, suggestion
from realsys.loading import anchor_spec, load_object, split_spec

ENTRY_POINT_GROUP = "realsys.workers"
WORKER_TYPES = ("generation_server", "gserver_manager", "model_worker", "master_worker", "rollout_worker")

WorkerClass = type[Worker] | type[AsyncWorker]

# True while a worker's module is imported, so that a script without a __main__ guard can't spawn itself for ever.
importing = False


def load_worker(name: str) -> WorkerClass:
    """The class of a registered type, `module:Class` or `file.py:Class`."""
    global importing
    importing = True
    try:
        return _checked(load_object(_resolve(name)), name)
    finally:
        importing = False


def worker_spec(worker: str | type) -> str:
    """The spec from which another process can load `worker`. The class itself is not imported here."""
    if isinstance(worker, str):
        spec = anchor_spec(_resolve(worker), ".")
        source, _ = split_spec(spec)
        if source.endswith(".py") and not os.path.isfile(source):
            raise ConfigError(f"there is no file {source}")
        return spec
    name = _checked(worker, repr(worker)).__qualname__
    module = sys.modules.get(worker.__module__)
    file = getattr(module, "__file__", None) or ""
    if "<locals>" in name or not os.path.isfile(file):
        where = "inside a function" if "<locals>" in name else "in a notebook or an interactive session"
        raise ConfigError(
            f"another process can't import {worker.__name__}, because it is defined {where}. Put it at the top level "
            f"of a file (in a notebook: %%writefile my_workers.py), and pass 'my_workers.py:{worker.__name__}'"
        )
    found = getattr(module, "__spec__", None)
    if found is None or found.name.startswith("_realsys_file_"):
        return f"{os.path.abspath(file)}:{name}"
    return f"{found.name}:{name}"


def _resolve(name: str) -> str:
    if ":" in name:
        return name
    from importlib.metadata import entry_points

    registered = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in registered:
        raise ConfigError(
            f"{name!r} is not module:Class, file.py:Class or a registered worker type{suggestion(name, registered)}"
        )
    return registered[name]


def _checked(found: object, name: str) -> WorkerClass:
    if not (isinstance(found, type) and issubclass(found, Worker | AsyncWorker)):
        raise ConfigError(f"{name} is not a subclass of realsys.Worker or realsys.AsyncWorker")
    return found
