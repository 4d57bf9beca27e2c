"""Asynchronous reinforcement learning for language models, on a worker-control framework that is useful alone."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from realsys import name_resolve
    from realsys.clients.llm_client import LLMClient, make_client
    from realsys.clients.messages import LLMRequest, LLMResponse
    from realsys.clients.trl import TRLClient
    from realsys.config import Sampling
    from realsys.control.controller import Controller, RayController, make_controller
    from realsys.control.errors import GroupError, RemoteError, RequestTimeout, WorkerDied, WorkerFailed
    from realsys.control.group import WorkerGroup
    from realsys.control.panel import make_control
    from realsys.control.registry import WORKER_TYPES, load_worker
    from realsys.control.server import make_server
    from realsys.control.worker import AsyncWorker, Poll, Worker, WorkerState, command
    from realsys.errors import RealsysError
    from realsys.rollout.conversation import Conversation
    from realsys.rollout.engine import RolloutEngine
    from realsys.rollout.episode import Episode, Sample
    from realsys.runs.train import train

__all__ = [
    "WORKER_TYPES",
    "AsyncWorker",
    "Controller",
    "Conversation",
    "Episode",
    "GroupError",
    "LLMClient",
    "LLMRequest",
    "LLMResponse",
    "Poll",
    "RayController",
    "RealsysError",
    "RemoteError",
    "RequestTimeout",
    "RolloutEngine",
    "Sample",
    "Sampling",
    "TRLClient",
    "Worker",
    "WorkerDied",
    "WorkerFailed",
    "WorkerGroup",
    "WorkerState",
    "command",
    "load_worker",
    "make_client",
    "make_control",
    "make_controller",
    "make_server",
    "name_resolve",
    "train",
]

# Every worker imports this package, so a name is loaded only when it is used.
_HOMES = {
    "clients.llm_client": ["LLMClient", "make_client"],
    "clients.messages": ["LLMRequest", "LLMResponse"],
    "clients.trl": ["TRLClient"],
    "control.controller": ["Controller", "RayController", "make_controller"],
    "control.errors": ["GroupError", "RemoteError", "RequestTimeout", "WorkerDied", "WorkerFailed"],
    "control.group": ["WorkerGroup"],
    "control.panel": ["make_control"],
    "control.registry": ["WORKER_TYPES", "load_worker"],
    "control.server": ["make_server"],
    "control.worker": ["AsyncWorker", "Poll", "Worker", "WorkerState", "command"],
    "errors": ["RealsysError"],
    "rollout.conversation": ["Conversation"],
    "rollout.engine": ["RolloutEngine"],
    "rollout.episode": ["Episode", "Sample"],
    "config": ["Sampling"],
    "runs.train": ["train"],
}


def __getattr__(name: str) -> Any:
    if name in ("name_resolve", "run_worker"):
        return importlib.import_module(f"realsys.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"realsys.{module}"), name)
    raise AttributeError(f"module 'realsys' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
