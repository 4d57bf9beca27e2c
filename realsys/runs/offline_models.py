"""Named models in `realsys eval`: each is served once, in this process, on the policy's device."""

import contextlib
from collections.abc import Callable

from realsys.config import RunConfig
from realsys.config.plan import Plan
from realsys.models.named import server_key
from realsys.rewards.inspection import take_models

_ONE_SERVER = {"count": 1, "tensor_parallel": 1, "gpus": None}


def with_evaluation_models(run: RunConfig) -> RunConfig:
    """A teacher may be large, so it is left out unless a reward or a workflow could call it."""
    models = {name: each.model_copy(update=_ONE_SERVER) for name, each in run.models.items()}
    if (distill := run.trainer.distill) and distill.teacher in models:
        evaluated = [source.run for source in (run.eval_sources or run.train_sources).values()]
        if not any(each.own_workflows or take_models(each.reward) for each in evaluated):
            del models[distill.teacher]
    return run.model_copy(update={"models": models, "trainer": run.trainer.model_copy(update={"distill": None})})


def serve_named_models(
    run: RunConfig, folders: dict[str, str], plan: Plan, key: str, wake: Callable[[], None], owned: contextlib.ExitStack
) -> tuple[dict[str, str], list[Callable[[], bool]]]:
    """Returns each model's URL, and the polls that one thread must call."""
    from realsys.serving.api.http import HttpServer, bind
    from realsys.serving.named_server import NamedServer

    urls, polls = {}, list[Callable[[], bool]]()
    for name, folder in folders.items():
        own_key = server_key(key, name)
        http = owned.enter_context(contextlib.closing(HttpServer(bind("127.0.0.1", 0, own_key), own_key)))
        polls.append(NamedServer(name, folder, run.models[name], plan.models[name], http, wake, owned).poll)
        urls[name] = http.url
    return urls, polls
