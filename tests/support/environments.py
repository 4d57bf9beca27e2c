"""Runs one group of an environment's episodes as a rollout worker does, on scripted models."""

import asyncio

from realsys.config.file import load_config
from realsys.rollout.episode import Timed
from realsys.rollout.group import run_group
from realsys.rollout.workflows.choice import Workflows, check_workflows


def config_for(path, **args):
    settings = {"model": "m", "run_dir": "r", "data": {"train": "t.jsonl"}, "workflow": {"path": path, "args": args}}
    return load_config(settings)


def check(path, **args):
    return check_workflows(config_for(path, **args), [])


def play(path, row, *engines, seconds=60, **args):
    """Each engine's episode, or the text of its failure."""

    async def group():
        workflows = Workflows(config_for(path, **args))
        try:
            return await run_group(Timed(workflows, seconds), None, row, engines)
        finally:
            await workflows.close()

    return asyncio.run(group()).results
