"""Everything that can be checked before a worker starts. It loads no model, so a mistake is reported in seconds."""

import hashlib
import importlib.util
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from realsys.clients.address import server_url
from realsys.errors import ConfigError, needs
from realsys.loading import split_spec
from realsys.models.source import find_model, model_digest
from realsys.rollout.dataset import open_datasets
from realsys.rollout.reading.checks import check_columns, check_images
from realsys.rollout.rewards import needed_columns
from realsys.rollout.workflows.choice import check_workflows
from realsys.runs.config import RunConfig, Server


class Inputs(NamedTuple):
    model_folder: str
    rows: dict[str, int]
    digests: dict[str, str]


def check_inputs(config: RunConfig) -> Inputs:
    _check_server(config.server)
    datasets = open_datasets(config.data)
    columns = needed_columns(config.reward)
    for dataset in datasets.values():
        check_columns(dataset, config.data, columns, config.own_workflows)
    check_workflows(config, datasets.values())
    _check_algorithm(config)
    folder = find_model(config.model)  # this late, since it may be a long download
    _check_heads(folder, config.server)
    for dataset in datasets.values():
        check_images(dataset, config.data, folder)
    digests = {"model": model_digest(folder)} | {f"data.{name}": data.digest for name, data in datasets.items()}
    for kind, spec in own_code(config):
        if ":" in spec and (source := _source_file(spec)):
            digests[f"{kind} {source}"] = hashlib.sha256(Path(source).read_bytes()).hexdigest()
    return Inputs(folder, {name: len(data) for name, data in datasets.items()}, digests)


def _check_algorithm(config: RunConfig) -> None:
    trainer = config.trainer
    trainer.overlong_stretch(config.sampling.max_new_tokens)
    if trainer.lora and not importlib.util.find_spec("peft"):
        with needs("lora"):
            raise ImportError("No module named 'peft'")
    if trainer.loss or ":" in trainer.advantage:
        from realsys.training.own import OwnAdvantage, OwnLoss  # late, since it imports torch

        for kind, spec in ((OwnAdvantage, trainer.advantage), (OwnLoss, trainer.loss or "")):
            if ":" in spec:
                kind(spec)


def _check_server(server: Server) -> None:
    for address in server.urls:
        server_url(address)
    if server.python and not shutil.which(server.python):
        raise ConfigError(f"server.python: {server.python} is not a program")
    elsewhere = server.urls or server.python or "PYTHONPATH" in server.env
    if server.backend != "builtin" and not elsewhere and not importlib.util.find_spec(server.backend):
        raise ConfigError(f"{server.backend} is not installed here: install it, or set server.python or server.urls")


def _check_heads(folder: str, server: Server) -> None:
    if server.backend == "builtin" and server.tensor_parallel > 1:
        shape = json.loads(Path(folder, "config.json").read_bytes())
        shape = shape.get("text_config", shape)
        if (heads := shape.get("num_key_value_heads") or shape.get("num_attention_heads", 0)) % server.tensor_parallel:
            raise ConfigError(f"server.tensor_parallel: {server.tensor_parallel} does not divide {heads} key heads")


def own_code(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Whatever may name a function or a class of the user's, so that a resumed run can say that it has changed."""
    yield from (("reward", reward.path) for reward in config.reward)
    yield from (("algorithm", spec or "") for spec in (config.trainer.advantage, config.trainer.loss))
    yield "filter", config.rollout.should_accept or ""
    for workflow in filter(None, (config.workflow, *config.workflows.values())):
        yield "workflow", workflow.path
        for key in ("tools", "environment", "agent") if workflow.path in ("multi_turn", "agent") else ():
            given = workflow.args.get(key)
            yield from (("workflow", str(spec)) for spec in (given if isinstance(given, list) else [given]))


def _source_file(spec: str) -> str | None:
    source = split_spec(spec)[0]
    if source.endswith(".py"):
        return source
    found = None if "." in source else importlib.util.find_spec(source)  # a dotted name would import its package
    return found.origin if found and found.has_location else None
