"""An evaluation outside a run: the run's workflows and rewards, on a built-in server in this process."""

import asyncio
import contextlib
import itertools
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.clients.server import Server
from realsys.errors import ConfigError
from realsys.rollout.runner import Runner
from realsys.runs.config import RunConfig
from realsys.runs.memory.deciding import engine_options, plan_evaluation
from realsys.runs.preflight import Inputs
from realsys.runs.progress import say, say_skipped
from realsys.runs.scores import Answer


def audition(run: RunConfig, inputs: Inputs, checkpoint: Path | None, show: Callable[[Answer], None]) -> list[Answer]:
    """Answers to the evaluation data, or else to the training data. `show` gets each in order, as it is ready."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    run = run.model_copy(update={"run_dir": os.devnull})  # rewards would add to the logs of a run that is there
    with _server(run, inputs, checkpoint) as (url, key, context):
        return asyncio.run(_ask(run, Runner(run, inputs.model_folder), url, key, context, show))


@contextlib.contextmanager
def _server(run: RunConfig, inputs: Inputs, checkpoint: Path | None) -> Iterator[tuple[str, str, int]]:
    from realsys.models.tokenizer import load_tokenizer
    from realsys.serving.http import HttpServer, bind
    from realsys.serving.opening import open_engine
    from realsys.serving.standalone import Standalone

    model_folder, with_adapter = inputs.model_folder, bool(checkpoint and run.trainer.lora)
    decision = plan_evaluation(run, model_folder, inputs.prompt_tokens, with_adapter)
    say("\n".join(decision.lines))
    dtype, options = decision.plan.dtype, engine_options(decision.plan, run.server)
    if with_adapter:  # as in training: merged into bfloat16, small changes would be lost
        options, checkpoint = options | {"trainer": run.trainer, "adapter_from": checkpoint}, None
    engine, _ = open_engine(str(checkpoint or model_folder), dtype, contextlib.ExitStack(), **options)
    key = secrets.token_hex(24)
    http = HttpServer(bind("127.0.0.1", 0, key), key)
    server = Standalone(engine, load_tokenizer(model_folder), http, run.model)
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    try:
        yield http.url, key, engine.context
    finally:
        server.stop()
        thread.join()


async def _ask(
    run: RunConfig, runner: Runner, url: str, key: str, context: int, show: Callable[[Answer], None]
) -> list[Answer]:
    async def route(failed: Server | None) -> Server:
        if failed:
            await server.check()  # there is no other, so waiting would not help
        return server

    async def answer(row: int) -> list[Answer]:
        async with room:
            return await runner.answers(name, row, route)

    name, limit, answers = "eval" if run.data.eval else "train", run.prompt_limit(context), []
    room = asyncio.Semaphore(max(1, run.server.max_running // run.eval.samples))
    async with contextlib.AsyncExitStack() as stack:
        connections, data = Connections(key), runner.data[name]
        stack.push_async_callback(connections.close)
        stack.push_async_callback(runner.close)
        server = BuiltinServer(url, connections, run.rollout.timeout, context)
        await runner.start()
        say_skipped(data.path, len(data), skipped := await runner.too_long(name, limit), limit)
        if not (rows := list(itertools.islice(sorted(set(range(len(data))) - set(skipped)), run.eval.limit))):
            raise ConfigError(f"every prompt in {data.path} is over {limit} tokens")
        say(f"asking {len(rows)} of the {len(data)} prompts in {data.path}")
        for task in [asyncio.create_task(answer(row)) for row in rows]:
            for each in await task:
                show(each)
                answers.append(each)
    return answers
