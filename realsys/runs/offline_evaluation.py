"""An evaluation outside a run: the run's workflows and rewards, on a built-in server in this process."""

import asyncio
import collections
import contextlib
import os
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from realsys.config import RunConfig
from realsys.data.serialization import frame, receive
from realsys.dispatch.dispatcher import MAX_FIRST_ROW_DEATHS
from realsys.dispatch.eval_queue import EvalQueue
from realsys.dispatch.rollout_pool import RolloutWorkerPool
from realsys.errors import ConfigError, RealsysError
from realsys.launch.local import Process, shared_launcher, spawn_module
from realsys.memory.entry_points import engine_options, plan_evaluation
from realsys.models.adapter_folder import trained_adapter
from realsys.protocol import DataSurvey, EvalAnswer
from realsys.rollout.debugging import NO_TIMEOUT, is_debugging, run_debugging
from realsys.rollout.eval_metrics import EvalPlan, failed_answers
from realsys.runs.offline_models import serve_named_models
from realsys.runs.preflight import Inputs
from realsys.runs.progress import say_skipped
from realsys.terminal import say

_Channel = tuple[Process | None, asyncio.StreamReader, asyncio.StreamWriter]
_WORKER = "the one process"
_EXIT_SECONDS = 5.0
_Row = tuple[str, int]  # a source's key, and a row's number


def evaluate_offline(
    run: RunConfig, inputs: Inputs, checkpoint: Path | None, show: Callable[[EvalAnswer], None], debug: bool = False
) -> list[EvalAnswer]:
    """Answers to the evaluation data, or else to the training data. `show` gets each in order, as it is ready."""
    sources = [] if run.data.eval else [source.run for source in run.train_sources.values()]
    if any(each.trainer.is_supervised or not (each.reward or each.own_workflows) for each in sources):
        raise ConfigError(f"give data.eval and a reward to evaluate: {run.trainer.algorithm}'s rows have no score")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    run = run.model_copy(update={"run_dir": os.devnull})  # or rewards would write to an existing run's logs
    if debug:
        run.rollout = run.rollout.model_copy(update={"timeout": NO_TIMEOUT, "reward_timeout": NO_TIMEOUT})
    with (
        shared_launcher().temporary_folder() as scratch,
        _server(run, inputs, checkpoint, scratch) as served,
    ):
        settings: dict[str, Any] = {
            "run": run.model_dump(mode="json", by_alias=True),
            "model_folder": inputs.model_folder,
            "function_rows": inputs.function_rows,
        }
        settings |= served | {"scratch": scratch}
        work = _Evaluation(run, settings, show).answers()
        return run_debugging(work) if debug else asyncio.run(work)


@contextlib.contextmanager
def _server(run: RunConfig, inputs: Inputs, checkpoint: Path | None, scratch: str) -> Iterator[dict[str, Any]]:
    """Serves the policy and the named models in one thread. Yields the settings that say how to reach them."""
    from realsys.models.tokenizer import load_tokenizer
    from realsys.serving.api.http import HttpServer, bind
    from realsys.serving.engine.opening import open_engine
    from realsys.serving.standalone import Standalone

    model_folder = inputs.model_folder
    checkpoint = checkpoint or trained_adapter(model_folder)
    with_adapter = bool(checkpoint and run.trainer.lora)
    decision = plan_evaluation(run, model_folder, inputs.prompt_tokens, with_adapter, inputs.named_folders)
    say("\n".join(decision.lines))
    dtype, options = decision.plan.dtype, engine_options(decision.plan, run.server)
    if with_adapter:  # keep the adapter separate, as in training: merging in bfloat16 would lose small changes
        options, checkpoint = options | {"trainer": run.trainer, "adapter_from": checkpoint}, None
    engine, _ = open_engine(str(checkpoint or model_folder), dtype, contextlib.ExitStack(), **options)
    key = secrets.token_hex(24)
    http = HttpServer(bind("127.0.0.1", 0, key), key)
    tokenizer = load_tokenizer(model_folder, scratch)
    server = Standalone(engine, tokenizer, http, run.model, update_refusal="this server is evaluating one model")
    with contextlib.ExitStack() as owned:
        named_urls, polls = serve_named_models(run, inputs.named_folders, decision.plan, key, server.wake, owned)
        (thread := threading.Thread(target=server.run, args=polls, daemon=True)).start()
        try:
            yield {"url": http.url, "key": key, "context": engine.context, "named_urls": named_urls}
        finally:
            server.stop()
            thread.join()


class _Evaluation:
    """Sends the rows to a child process, and replaces the process if it dies, with the same retry rules as a run."""

    def __init__(self, run: RunConfig, settings: dict[str, Any], show: Callable[[EvalAnswer], None]) -> None:
        self._run, self._settings, self._show = run, settings, show
        self._queue = EvalQueue(rollout_pool := RolloutWorkerPool())
        self._rollout_pool, self._surveyed = rollout_pool, False
        self._sources = list((run.eval_sources or run.train_sources).values())
        self._unsent, self._unshown = collections.deque[_Row](), collections.deque[_Row]()
        self._ended: dict[_Row, list[EvalAnswer]] = {}
        self._has_worked = False

    async def answers(self) -> list[EvalAnswer]:
        deaths = 0
        while not self._surveyed or self._unshown:
            async with (_in_this_process if is_debugging() else _process)() as (process, reader, writer):
                survey = [] if self._surveyed else [source.key for source in self._sources]
                writer.write(frame(self._settings | {"survey": survey}))
                if (found := _checked(await receive(reader))) is not None:
                    self._begin(found["data"])
                    await self._ask(reader, writer)
            running_count, deaths = self._rollout_pool.lose(_WORKER), deaths + 1
            if found is None or (self._unshown and not self._has_worked and deaths > MAX_FIRST_ROW_DEATHS):
                code = process and process.exited.result(_EXIT_SECONDS)
                raise RealsysError(f"the process of the workflows and tools keeps ending, with code {code}")
            for job in self._queue.lose(_WORKER, running_count):
                misses = failed_answers(job.row, self._run.eval.samples, job.suspect.describe())
                self._end((job.source, job.row), misses)
        return self._plan.answers()

    def _begin(self, data: dict[str, DataSurvey]) -> None:
        self._rollout_pool.set_workers([_WORKER])
        if self._surveyed:
            return
        self._plan = EvalPlan(self._run.eval, self._sources, data)
        for source in self._sources:
            say_skipped(source.path, **(found := data[source.key]))
            if len(found["skipped"]) == found["rows"]:
                raise ConfigError(f"every prompt in {source.path} is over {found['limit']} tokens")
            asked = sum(key == source.key for key, _ in self._plan.rows)
            say(f"asking {asked} of the {found['rows']} prompts in {source.path}")
        self._unsent += self._plan.rows
        self._unshown += self._plan.rows
        self._surveyed = True

    async def _ask(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Returns once every row has ended, or the process has."""
        queue, running = self._queue, {}
        width = 1 if is_debugging() else max(1, self._run.server.max_running // self._run.eval.samples)
        while self._unshown:
            while self._unsent and len(queue.waiting) + len(queue.running) < width:
                queue.add(*self._unsent.popleft())
            for job in queue.start():
                running[job.source, job.row] = job
                writer.write(frame((job.source, job.row)))
            if (reply := _checked(await receive(reader))) is None:
                return
            queue.end(running.pop(row := (reply["source"], reply["row"])), _WORKER)
            self._has_worked = True
            self._end(row, reply["answers"])

    def _end(self, row: _Row, answers: list[EvalAnswer]) -> None:
        self._plan.add(row[0], answers)
        self._ended[row] = answers
        while self._unshown and self._unshown[0] in self._ended:
            for answer in self._ended[self._unshown.popleft()]:
                self._show(answer)


@contextlib.asynccontextmanager
async def _process() -> AsyncIterator[_Channel]:
    """Start the evaluation process, which exits when its socket closes. It has our stdin, for a tool's debugger."""
    process, ours = spawn_module("realsys.rollout.eval_process", stdin=None)
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        yield process, reader, writer
    finally:
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        writer.transport.abort()
        with contextlib.suppress(TimeoutError):
            process.exited.result(_EXIT_SECONDS)
        process.kill_tree()


@contextlib.asynccontextmanager
async def _in_this_process() -> AsyncIterator[_Channel]:
    from realsys.rollout.eval_process import serve_rows

    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    (serving := asyncio.create_task(serve_rows(theirs))).add_done_callback(lambda _: writer.transport.abort())
    try:
        yield None, reader, writer
    finally:
        writer.transport.abort()
        await serving


def _checked(message: dict[str, Any] | None) -> dict[str, Any] | None:
    if message and "error" in message:
        raise (ConfigError if message["config"] else RealsysError)(message["error"])
    return message
