"""Everything that can be checked before a worker starts. It loads no model, so a mistake is reported in seconds."""

import functools
import importlib.util
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from realsys.addresses import bind_host
from realsys.clients.address import server_url
from realsys.config import DataSource, RunConfig, Sampling, ServerConfig
from realsys.config.data import names_function
from realsys.control.directory import STORE_VARIABLE
from realsys.control.registry import load_worker, worker_spec
from realsys.data.checks import Needs, check_columns, check_images
from realsys.data.dataset import Dataset, Row
from realsys.data.demonstrations import AsPrompts, Demonstrations
from realsys.data.prompts import Prompts
from realsys.data.sources import open_source, rows_file
from realsys.dispatch.curriculum import sampler_class
from realsys.errors import ConfigError, check_installed, naming, needs
from realsys.launch.run_code import run_snapshot, taking_snapshot
from realsys.loading import sources_of
from realsys.memory.workload import longest_prompt
from realsys.models.outline import outline
from realsys.models.source import find_model, is_vlm, key_heads, model_digest, weight_files
from realsys.models.tokenizer import load_tokenizer
from realsys.rewards.inspection import needed_columns
from realsys.rollout.workflows.choice import check_workflows
from realsys.runs.folder.history import ROWS_FOLDER
from realsys.runs.given_adapter import check_weights, take_adapter
from realsys.runs.named_model_checks import check_model_names, check_named_models, named_digests
from realsys.runs.own_code import code_digests, own_code
from realsys.terminal import say

FIRST_ROWS = 32


class Inputs(NamedTuple):
    model_folder: str
    rows: dict[str, int]  # of all sources together, under "train" and "eval"
    digests: dict[str, str]
    first_rows: dict[str, list[Row]]  # of each training source, by its name
    prompt_tokens: int  # roughly, of the longest prompt; 0 if images leave that unknown
    function_rows: dict[str, str]  # the file of each function's rows, by `DataSource.key`
    named_folders: dict[str, str]  # of each named model that the run serves


def check_inputs(
    config: RunConfig, dry_run: bool = False, earlier: Path | None = None, with_data: bool = True
) -> Inputs:
    """Check a run's inputs. A dry run downloads no weights, and also imports the user's worker classes.

    `earlier` is the folder of a run to go on from, whose functions' rows are used again. A replay opens no data,
    and asks no teacher, so it gives `with_data=False`.
    """
    if not (code := run_snapshot.get()):
        with taking_snapshot():
            return check_inputs(config, dry_run, earlier, with_data)
    code.add(sources_of(spec for _, spec in own_code(config)))
    sources = config.sources if with_data else []
    if with_data:
        check_model_names(config)
    _check_server(config.server)
    _check_extras(config)
    for source in sources:
        _check_guidance(source.run.sampling)
    _check_places(config)
    function_rows = {
        source.key: str(rows_file(source, Path(code.folder), earlier and earlier / ROWS_FOLDER))
        for source in sources
        if names_function(source.path)
    }
    datasets = {source.key: open_source(source, function_rows) for source in sources}
    for warning in _repeated_rows({key: datasets[key] for key in function_rows}):
        say(f"# {warning}" if dry_run else warning)
    datasets |= {each.key: AsPrompts(datasets[each.key], each.run.data) for each in sources if each.is_supervised}

    def model_folder() -> str:
        return find_model(config.model, not dry_run or os.path.isabs(config.model), bool(config.trainer.lora))

    columns: dict[str, Needs] = {}
    longest_prompts = {each.key: _check_source(each, datasets[each.key], model_folder, columns) for each in sources}
    if config.data.sampler:
        sampler_class(config.data.sampler)
    _check_algorithm(config)
    _check_workers(config, imports=dry_run)
    folder = model_folder()  # late, since it may take long
    for note in (*check_weights(folder), *take_adapter(config, folder)):
        say(f"# {note}" if dry_run else note)
    _check_heads(folder, config.server)
    if is_vlm(folder):  # its processor is loaded even where no row has an image
        with needs("vision"):
            importlib.import_module("PIL")
    has_images = {each.key: check_images(datasets[each.key], each.run.data, folder) for each in sources}
    lengths = [longest_prompt(each.run, longest_prompts[each.key], folder, has_images[each.key]) for each in sources]
    prompt_tokens = max(lengths, default=0) if all(lengths) else 0
    trains_on_images = any(has_images[each.key] for each in sources if each.kind == "train")
    named = check_named_models(config, folder, prompt_tokens, trains_on_images, dry_run) if with_data else {}
    digests = {"model": model_digest(folder)} if weight_files(Path(folder)) else {}
    digests |= {f"data.{key}": data.digest for key, data in datasets.items()}
    digests |= code_digests(config, code) | named_digests(named)
    rows, first_rows = {"train": 0, "eval": 0}, {}
    for source in (each for each in sources if each.weight != 0):
        rows[source.kind] += len(dataset := datasets[source.key])
        if source.kind == "train":
            first_rows[source.name] = [dataset[index] for index in range(min(FIRST_ROWS, len(dataset)))]
    return Inputs(folder, rows, digests, first_rows, prompt_tokens, function_rows, named)


def _repeated_rows(of_functions: dict[str, Dataset]) -> Iterator[str]:
    """By default a function gets the same seed, and so gives the same rows, for training and for evaluation."""
    for (first, trained), (second, evaluated) in itertools.permutations(of_functions.items(), 2):
        compared = range(min(FIRST_ROWS, len(trained), len(evaluated)))
        if (
            first.startswith("train")
            and second.startswith("eval")
            and all(trained[n] == evaluated[n] for n in compared)
        ):
            yield (
                f"warning: data.{second} begins with the rows of data.{first}, so the model is evaluated on what it "
                "trains on. Give it another seed or split in its args"
            )


def _check_source(
    source: DataSource, dataset: Dataset, model_folder: Callable[[], str], needs: dict[str, Needs]
) -> list[str]:
    """Check a source's rows against its rewards and workflows. Returns the texts of its longest prompts.

    `needs` caches the columns that each list of rewards needs, since finding them takes a process.
    """
    run = source.run

    @functools.cache
    def prompts() -> Prompts:  # loaded only for sft, for tools, and for rows with an unusual role
        return Prompts(load_tokenizer(folder := model_folder()), run.data, folder)

    if source.is_supervised:
        return Demonstrations(prompts(), run.data, run.trainer.assistant_only).check(dataset)
    if (rewards := repr(run.reward)) not in needs:
        needs[rewards] = needed_columns(run.reward, bool(run.models))
    longest = check_columns(
        dataset, run.data, needs[rewards], run.own_workflows, lambda role: prompts().template.traits.drops_role(role)
    )
    if check_workflows(run, [dataset], source.kind == "eval") or run.data.tool_format:
        prompts().template.check_tools()
    return longest


def _check_extras(config: RunConfig) -> None:
    """Check that optional packages are installed, if they are slow to import or only a worker imports them."""
    wanted: dict[str, str] = {name: name for name in config.report_to}
    wanted |= {"lora": "peft"} if config.trainer.lora else {}
    wanted |= {"ray": "ray"} if config.launcher == "ray" else {}
    guides = any(each.run.sampling.regex or each.run.sampling.json_schema for each in config.sources)
    wanted |= {"guidance": "llguidance"} if guides else {}
    for extra, module in wanted.items():
        check_installed(extra, module)


def _check_guidance(sampling: Sampling) -> None:
    regex, schema = sampling.regex, sampling.json_schema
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
    for source in config.train_sources.values():
        trainer.overlong_buffer(source.run.sampling.max_new_tokens)
    for key, function in trainer.own_functions.items():
        if (file := function.path.rpartition(":")[0]).endswith(".py") and not os.path.isfile(file):
            raise ConfigError(f"trainer.{key}: there is no file {file}")
    if trainer.own_functions:
        from realsys.training.user_functions import load_user_functions  # late, since it imports torch

        load_user_functions(trainer)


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
        if (heads := key_heads(folder)) % server.tensor_parallel:
            raise ConfigError(f"server.tensor_parallel: {server.tensor_parallel} does not divide {heads} key heads")
        if outline(folder).mixers.layers:
            raise ConfigError(
                "server.tensor_parallel: the built-in server can't divide this model's recurrent layers. "
                "Set it to 1 and use more servers, or use the backend vllm or sglang"
            )
