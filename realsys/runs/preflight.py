"""Everything that can be checked before a worker starts. It loads no model, so a mistake is reported in seconds."""

import functools
import hashlib
import importlib.util
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from realsys.addresses import bind_host
from realsys.chat.template import ChatTemplate
from realsys.clients.address import server_url
from realsys.config import RunConfig, ServerConfig
from realsys.control.directory import STORE_VARIABLE
from realsys.control.registry import load_worker, worker_spec
from realsys.data.checks import check_columns, check_images
from realsys.data.dataset import Row, open_datasets
from realsys.data.prompts import Prompts
from realsys.errors import ConfigError, naming, needs
from realsys.launch.run_code import run_snapshot, taking_snapshot
from realsys.loading import sources_of
from realsys.memory.workload import longest_prompt
from realsys.models.outline import outline
from realsys.models.source import find_model, is_vlm, model_digest, weight_files
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.scoring import needed_columns
from realsys.rollout.workflows.choice import check_workflows
from realsys.runs.folder.integrity import check_model
from realsys.snapshot import CodeSnapshot
from realsys.terminal import say

FIRST_ROWS = 32


class Inputs(NamedTuple):
    model_folder: str
    rows: dict[str, int]
    digests: dict[str, str]
    first_rows: list[Row]  # of the training data
    prompt_tokens: int  # roughly, of the longest prompt; 0 if images leave that unknown


def check_inputs(config: RunConfig, dry_run: bool = False) -> Inputs:
    """Check a run's inputs. A dry run downloads no weights, and also imports the user's worker classes."""
    if not (code := run_snapshot.get()):
        with taking_snapshot():
            return check_inputs(config, dry_run)
    code.add(sources_of(spec for _, spec in own_code(config)))
    _check_server(config.server)
    _check_extras(config)
    _check_guidance(config)
    _check_places(config)
    datasets = open_datasets(config.data)
    columns = needed_columns(config.reward)

    def model_folder() -> str:
        return find_model(config.model, not dry_run or os.path.isabs(config.model))

    @functools.cache
    def template() -> ChatTemplate:  # loaded only for tools, and for rows with an unusual role
        return Prompts(load_tokenizer(folder := model_folder()), config.data, folder).template

    longest_prompts = []
    for dataset in datasets.values():
        longest_prompts += check_columns(
            dataset, config.data, columns, config.own_workflows, lambda role: template().traits.drops_role(role)
        )
    if check_workflows(config, datasets.values()) or config.data.tool_format:
        template().check_tools()
    _check_algorithm(config)
    _check_workers(config, imports=dry_run)
    folder = model_folder()  # late, since it may take long
    if warning := check_model(Path(folder)):  # it may be another run's checkpoint
        say(f"# {warning}" if dry_run else warning)
    _check_heads(folder, config.server)
    if is_vlm(folder):  # its processor is loaded even where no row has an image
        with needs("vision"):
            importlib.import_module("PIL")
    with_images = [check_images(dataset, config.data, folder) for dataset in datasets.values()]
    digests = {"model": model_digest(folder)} if weight_files(Path(folder)) else {}
    digests |= {f"data.{name}": data.digest for name, data in datasets.items()}
    digests |= _code_digests(config, code)
    first_rows = [datasets["train"][index] for index in range(min(FIRST_ROWS, len(datasets["train"])))]
    rows = {name: len(data) for name, data in datasets.items()}
    return Inputs(folder, rows, digests, first_rows, longest_prompt(config, longest_prompts, folder, any(with_images)))


def _check_extras(config: RunConfig) -> None:
    """Check that optional packages are installed, if they are slow to import or only a worker imports them."""
    wanted: dict[str, str] = {name: name for name in config.report_to}
    wanted |= {"lora": "peft"} if config.trainer.lora else {}
    wanted |= {"ray": "ray"} if config.launcher == "ray" else {}
    wanted |= {"guidance": "llguidance"} if config.sampling.regex or config.sampling.json_schema else {}
    for extra, module in wanted.items():
        if not importlib.util.find_spec(module):
            with needs(extra):
                raise ImportError(f"No module named {module!r}")


def _check_guidance(config: RunConfig) -> None:
    regex, schema = config.sampling.regex, config.sampling.json_schema
    if regex or schema:
        from realsys.serving.guidance import check_grammar  # late, since it imports numpy

        with naming("sampling.regex" if regex else "sampling.json_schema", "guidance"):
            check_grammar(regex, schema)


def _check_places(config: RunConfig) -> None:
    if config.has_external_workers and not (config.name_store or os.environ.get(STORE_VARIABLE)):
        raise ConfigError(f"external workers find the run through a name store: set name_store or {STORE_VARIABLE}")
    if config.network.interface != "auto":
        bind_host(config.network.interface)
    elif config.launcher == "local":
        raise ConfigError(
            "network.interface: auto needs `launcher: ray` or `slurm`. Name an interface, or leave the key out"
        )


def _check_workers(config: RunConfig, imports: bool) -> None:
    for name, group in config.workers.items():
        if group.worker and not group.external:
            with naming(f"workers.{name}.class", group.worker):
                spec = worker_spec(group.worker)
                if imports and not group.env:  # with `env` set, the import may need those variables
                    load_worker(spec)


def _check_algorithm(config: RunConfig) -> None:
    trainer = config.trainer
    trainer.overlong_buffer(config.sampling.max_new_tokens)
    if trainer.loss or ":" in trainer.advantage:
        for key, spec in (("advantage", trainer.advantage), ("loss", trainer.loss or "")):
            if (file := spec.rpartition(":")[0]).endswith(".py") and not os.path.isfile(file):
                raise ConfigError(f"trainer.{key}: there is no file {file}")
        from realsys.training.user_functions import UserAdvantage, UserLoss  # late, since it imports torch

        for kind, spec in ((UserAdvantage, trainer.advantage), (UserLoss, trainer.loss or "")):
            if ":" in spec:
                kind(spec)


def _check_server(server: ServerConfig) -> None:
    for address in server.urls:
        server_url(address)
    if server.python and not shutil.which(server.python):
        raise ConfigError(f"server.python: {server.python} is not a program")
    elsewhere = server.urls or server.python or "PYTHONPATH" in server.env
    if server.backend != "builtin" and not elsewhere and not importlib.util.find_spec(server.backend):
        raise ConfigError(f"{server.backend} is not installed here: install it, or set server.python or server.urls")


def _check_heads(folder: str, server: ServerConfig) -> None:
    if server.backend == "builtin" and server.tensor_parallel > 1:
        shape = json.loads(Path(folder, "config.json").read_bytes())
        shape = shape.get("text_config", shape)
        if (heads := shape.get("num_key_value_heads") or shape.get("num_attention_heads", 0)) % server.tensor_parallel:
            raise ConfigError(f"server.tensor_parallel: {server.tensor_parallel} does not divide {heads} key heads")
        if outline(folder).mixers.layers:
            raise ConfigError(
                "server.tensor_parallel: the built-in server can't divide this model's recurrent layers. "
                "Set it to 1 and use more servers, or use the backend vllm or sglang"
            )


def own_code(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Yield the kind and value of every setting that may name a function or class of the user's."""
    yield from (("reward", reward.path) for reward in config.reward)
    yield from (("algorithm", spec or "") for spec in (config.trainer.advantage, config.trainer.loss))
    for name, group in config.workers.items():
        if group.worker and not group.external:
            with naming(f"workers.{name}.class", group.worker):
                yield "worker", worker_spec(group.worker)
        elif group.worker:
            yield "worker", group.worker
    yield "filter", config.rollout.should_accept or ""
    for workflow in filter(None, (config.workflow, *config.workflows.values())):
        yield "workflow", workflow.path
        for key in ("tools", "environment", "agent") if workflow.path in ("multi_turn", "agent") else ():
            given = workflow.args.get(key)
            yield from (("workflow", str(spec)) for spec in (given if isinstance(given, list) else [given]))


def _code_digests(config: RunConfig, code: CodeSnapshot) -> dict[str, str]:
    """Digests of the user's code, keyed by kind and path, so that a resumed run can say which file has changed."""
    named = {(kind, _source_file(source)) for kind, spec in own_code(config) for source in sources_of([spec])}
    digests = {}
    for path in code.imported():
        for kind in sorted(kind for kind, file in named if file == path) or ["module"]:
            digests[f"{kind} {path}"] = hashlib.sha256(code.read(path)).hexdigest()
    # An installed module is not in the snapshot, but an upgrade of it is a change too.
    for kind, file in sorted(each for each in named if os.path.isfile(each[1]) and not code.has(each[1])):
        digests[f"{kind} {file}"] = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return digests


def _source_file(source: str) -> str:
    """A source's file. Empty for a dotted module name, since finding that would import its package."""
    if source.endswith(".py"):
        return source
    found = None if "." in source else importlib.util.find_spec(source)
    return found.origin if found and found.origin and found.has_location else ""
