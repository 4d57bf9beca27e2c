"""The user's functions and classes that a config names, and the digests of their files."""

import hashlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from realsys.config import RunConfig
from realsys.config.data import names_function
from realsys.control.registry import worker_spec
from realsys.errors import naming
from realsys.loading import sources_of
from realsys.snapshot import CodeSnapshot


def own_code(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Yield the kind and value of every setting that may name a function or class of the user's."""
    sources = config.sources
    yield from (("reward", reward.path) for source in sources for reward in source.run.reward)
    yield from (("data", source.path) for source in sources if names_function(source.path))
    yield "sampler", config.data.sampler.path if config.data.sampler else ""
    yield from (("algorithm", function.path) for function in config.trainer.own_functions.values())
    for name, group in config.workers.items():
        if group.worker and not group.external:
            with naming(f"workers.{name}.class", group.worker):
                yield "worker", worker_spec(group.worker)
        elif group.worker:
            yield "worker", group.worker
    yield "filter", config.rollout.should_accept or ""
    for workflow in config.all_workflows:
        yield "workflow", workflow.path
        for key in () if ":" in workflow.path else ("tools", "environment", "agent"):  # of a built-in workflow
            given = workflow.args.get(key)
            yield from (("workflow", str(spec)) for spec in (given if isinstance(given, list) else [given]))


def code_digests(config: RunConfig, code: CodeSnapshot) -> dict[str, str]:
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
