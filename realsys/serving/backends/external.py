"""SGLang or vLLM as a run's server. An update counts only once the probe's log-probabilities match the trainer's."""

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path

import torch

from realsys.background import in_thread
from realsys.clients.address import server_url
from realsys.clients.connection import Connections, Refused, Unavailable
from realsys.clients.llm_client import BACKENDS
from realsys.clients.server import Keep
from realsys.clients.vllm import VLLMServer, needs_untied_head
from realsys.config import EXTERNAL_START_SECONDS, Job
from realsys.config.devices import SERVER
from realsys.errors import ConfigError, RealsysError
from realsys.launch.hardware import host_memory, survey_gpus
from realsys.launch.local import scratch_in_memory
from realsys.memory.entry_points import plan_in_worker
from realsys.models.host_files import servers_on_this_host
from realsys.models.loading import choose_dtype, context_length, load_model, vocabulary_size
from realsys.models.lora import Adapter
from realsys.models.outline import meta_model
from realsys.models.tokenizer import end_tokens, load_tokenizer
from realsys.protocol import ProbeMismatch, ServerInfo, Version
from realsys.serving.api.http import HttpServer
from realsys.serving.backends.adapters import AdapterSender, why_merged
from realsys.serving.backends.broadcasts import BroadcastReceiver, CantBroadcast, linked_model, why_not_broadcast
from realsys.serving.backends.external_process import ArgumentsRefused, ServerProcess, server_gpus
from realsys.serving.backends.proxy import GenerateProxy
from realsys.weights.export import Exporter
from realsys.weights.probe import check_probe, is_uniform, probe_ids
from realsys.weights.sync import Receive

ADOPTION_SECONDS = 120.0
_RETRY_SECONDS = 0.25


class ExternalBackend:
    """If the server is lost, `poll` raises. The worker's replacement then starts another, or waits for the URL."""

    def __init__(
        self,
        job: Job,
        index: int,
        http: HttpServer,
        wake: Callable[[], None],
        receive: Receive,
        owned: contextlib.ExitStack,
        broadcasts: BroadcastReceiver | None = None,
    ) -> None:
        self._run, self._wake, self._receive, self._background = job.run, wake, receive, http.background
        self._failure: str | None = None
        self._log: Path | None = None  # of the server, if this worker has started it
        self._control_lock = asyncio.Lock()  # keeps a weight update and a sleep from overlapping
        self._wake_signal = Future[None]()
        urls, tokenizer = job.run.server.urls, load_tokenizer(job.model_folder, job.weights_folder)
        gpu = None if urls else next(iter(survey_gpus(server_gpus(job, index)[:1])), None)
        plan = job.plan if urls else plan_in_worker(job, SERVER, index, lambda: (gpu or host_memory(), bool(gpu)))
        self._dtype = choose_dtype(plan.dtype if plan else job.run.dtype, torch.device("cpu"))
        model, source = meta_model(job.model_folder, self._dtype), Path(job.model_folder)
        self._broadcasts = broadcasts if gpu or job.run.server.updates == "broadcast" else None
        if self._broadcasts and (reason := why_not_broadcast(source)):
            self._stop_broadcasts(reason)
        # A vLLM at a URL may be on a CPU. If it is not, and has tied its head, it skips the exported one.
        untie = job.run.server.backend == "vllm" and not gpu and needs_untied_head(model.config.model_type)
        ends, size = end_tokens(job.model_folder, tokenizer), sum(each.nbytes for each in model.parameters())
        exports = functools.cache(lambda: _export_folder(job, size, bool(gpu), owned))

        @functools.cache
        def exporter() -> Exporter:
            """It holds the whole model on the host, which a server that is broadcast to never needs."""
            whole = load_model(job.model_folder, self._dtype, torch.device("cpu"))
            made = Exporter(whole, source, Path(exports(), f"server_{index}"), untie, ends)
            owned.callback(made.close)
            return made

        self._exporter = exporter
        self._adapter: Adapter | None = None  # to merge into the model, if the server can't apply it
        self._adapter_sender: AdapterSender | None = None
        self._why_merged = why_merged(job) if job.run.trainer.lora else None
        if job.run.trainer.lora and not self._why_merged:
            self._adapter_sender = AdapterSender(job, Path(exports(), f"server_{index}_adapters"), receive)
            owned.callback(self._adapter_sender.close)
        process, unix_socket = None, None
        deadline = time.monotonic() + (ADOPTION_SECONDS if urls else EXTERNAL_START_SECONDS - 60)
        if urls:
            url, key = server_url(urls[index]), os.environ.get("REALSYS_API_KEY")
        else:
            assert plan
            folder = linked_model(source, ends, owned) if self._broadcasts else exporter().write({})
            launch = functools.partial(ServerProcess, job, index, folder, plan, gpu, key := os.urandom(16).hex())
            process, unix_socket = self._start(launch, deadline, owned)
            url, self._log = process.url, process.log
        connections = Connections(key, unix_socket)
        owned.callback(http.close, connections.close)
        self._server = BACKENDS[job.run.server.backend](url, connections, job.run.rollout.timeout)
        if self._broadcasts:
            self._broadcasts.attach(self._server, self._dtype, self._lose)
        self._proxy = GenerateProxy(self._server, tokenizer, self._fail)
        self._background.run(self._connect_and_verify(process, probe_ids(tokenizer, vocabulary_size(model)), deadline))
        if self._why_merged and (lora := job.run.trainer.lora):
            print(f"{job.run.server.backend} is sent merged weights, and not the adapter: {self._why_merged}")
            base = load_model(job.model_folder, self._dtype, torch.device("cpu"))
            self._adapter = Adapter(base, lora, job.run.trainer.freeze_vision)
        self._server.context = min(self._server.context or 1 << 62, context_length(model, job.run.server.max_context))
        http.start({"POST /generate": self._proxy.generate})

    def poll(self) -> bool:
        if self._failure:
            raise RealsysError(self._failure)
        return False

    def load(self, version: Version) -> Future[float]:
        self.wake_up()
        reply = Future[float]()

        def answer(loading: Future[float]) -> None:
            if loading.cancelled():  # this worker is ending, which the manager must not take for a refusal
                return
            if error := loading.exception():
                reply.set_exception(error)
            else:
                reply.set_result(loading.result())

        self._background.submit(self._load(version)).add_done_callback(answer)
        return reply

    def sleep(self) -> Future[None]:
        self.wake_up()
        asleep, self._wake_signal = Future[None](), Future()
        self._background.submit(self._sleep_until_woken(asleep, self._wake_signal))
        return asleep

    def wake_up(self) -> None:
        """Wake the server up, if it sleeps."""
        if not self._wake_signal.done():
            self._wake_signal.set_result(None)

    def info(self) -> ServerInfo:
        proxy, server = self._proxy, self._server
        version = server.version if proxy.serving else None
        return ServerInfo(
            context=server.context, version=version, running=proxy.running, waiting=0, generated=proxy.generated
        )

    def _start(
        self, launch: Callable[[bool, str | None], ServerProcess], deadline: float, owned: contextlib.ExitStack
    ) -> tuple[ServerProcess, str | None]:
        """Returns the server's process, and its Unix socket if it listens on one."""
        process = launch(bool(self._adapter_sender), self._broadcasts.host if self._broadcasts else None)
        owned.callback(process.close)
        print(f"starting {self._run.server.backend}", flush=True)
        try:
            return process, process.wait_for_socket(deadline)
        except ArgumentsRefused:
            if self._adapter_sender:
                self._adapter_sender, self._why_merged = None, "this release refuses the arguments that enable LoRA"
            elif self._broadcasts:
                self._stop_broadcasts("this release refuses one of its arguments")
            else:
                raise
        return self._start(launch, deadline, owned)

    async def _load(self, version: Version) -> float:
        check = functools.partial(check_probe, version, dtype=self._dtype)
        try:
            if self._adapter_sender:
                async with self._control_lock:
                    gap = await self._adapter_sender.send(self._server, version, check)
                    self._proxy.serving = True
                    return gap
            return await self._load_whole(version, check)
        except (Unavailable, Refused) as error:  # the server's weights are now unknown
            self._lose(version, error)
            # Never reply. The manager would treat an error as a refusal of this version, and might end the run.
            return await asyncio.Future()

    async def _load_whole(self, version: Version, check: Callable[[list[float]], float]) -> float:
        swap = functools.partial(self._swap, version, check)
        if self._broadcasts:
            try:
                return await self._broadcasts.load(version, swap)
            except CantBroadcast as reason:
                self._stop_broadcasts(str(reason))
            self._proxy.serving = False
            try:
                await self._try_folders(version["probe_ids"])
            except ConfigError as error:
                raise ProbeMismatch(str(error)) from None  # which ends the run, as the error would have at the start
        folder = await in_thread(self._export, version)
        return await swap(lambda: self._server.load(folder, version["number"]))

    async def _swap(
        self, version: Version, check: Callable[[list[float]], float], change: Callable[[], Awaitable[None]]
    ) -> float:
        """Hold the server's requests until `change` has given it the version, and it has passed the probe."""
        async with self._control_lock, self._server.paused(self._how_to_keep(version)):
            self._proxy.serving = False
            try:
                await change()
                gap = check(await self._server.score(version["probe_ids"]))
            except (Unavailable, Refused, ProbeMismatch):
                self._server.interrupt()
                raise
            self._proxy.serving = True
        return gap

    def _how_to_keep(self, version: Version) -> Keep | None:
        """None if running requests must be interrupted: their stamps would be too new after a rollback."""
        server = self._server
        if not server.can_keep or not self._proxy.serving or version["number"] <= (server.version or 0):
            return None
        return "recompute" if self._run.server.recompute_kv else "cache"

    async def _sleep_until_woken(self, asleep: Future[None], wake_signal: Future[None]) -> None:
        try:
            async with self._control_lock, self._server.asleep():
                asleep.set_result(None)
                await asyncio.wrap_future(wake_signal)
        except Exception as error:  # nobody awaits this task, and the master would wait for `asleep` for ever
            self._fail(f"{self._run.server.backend} failed to sleep or to wake: {error}")

    def _export(self, version: Version) -> str:
        """Receive a version and write it as a model folder."""
        if self._adapter:
            return self._exporter().write(self._adapter.merged(self._receive(version, self._adapter.weights)))
        return self._exporter().write(self._receive(version, self._exporter().weights))

    async def _connect_and_verify(self, process: ServerProcess | None, ids: list[int], deadline: float) -> None:
        server, backend = self._server, self._run.server.backend
        if process:
            self._watch = asyncio.ensure_future(in_thread(lambda: self._fail(process.wait())))
        for attempt in itertools.count():
            self.poll()
            try:
                await server.check()
                break
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise RealsysError(f"{backend} did not come up: {error}") from None
                if not process and not attempt:
                    print(f"waiting up to {ADOPTION_SECONDS:g} s for {backend}: {error}", flush=True)
            await asyncio.sleep(_RETRY_SECONDS)
        if isinstance(server, VLLMServer):
            for source in self._run.train_sources.values():
                server.check_sampling(source.run.sampling)
        if self._adapter_sender:
            self._why_merged = await self._adapter_sender.trial(server, ids)
            if not self._why_merged:
                if not process:  # an earlier run may have left other weights on it
                    await server.load(await in_thread(lambda: self._exporter().write({})), 0)
                self._exporter().free_weights()
                return
            self._adapter_sender = None
        if not self._broadcasts:  # whose trial needs the trainer, and so comes with the first version
            await self._try_folders(ids)

    async def _try_folders(self, ids: list[int]) -> None:
        # One training step changes log-probabilities less than rounding does, so the probe could miss a server that
        # ignores reloads. Load weights with a uniform output first, and check that they take effect.
        server, backend = self._server, self._run.server.backend
        await server.load(await in_thread(lambda: self._exporter().write_uniform()), 0)
        if not is_uniform(await server.score(ids)):
            raise ConfigError(
                f"{backend} at {server.url} answers 200 to new weights, and goes on with the old. If the model has "
                "tied embeddings, start it from a copy with `tie_word_embeddings: false` and its own lm_head.weight"
            )

    def _stop_broadcasts(self, reason: str) -> None:
        self._broadcasts = None
        print(f"{self._run.server.backend} is sent folders, and not broadcasts: {reason}", flush=True)

    def _lose(self, version: Version, error: Exception) -> None:
        self._fail(f"{self._run.server.backend} failed at version {version['number']}: {error}")

    def _fail(self, reason: str) -> None:
        if self._log and str(self._log) not in reason:
            reason += f"; see {self._log}"
        self._failure = self._failure or reason
        self._wake()


def _export_folder(job: Job, size: int, on_gpu: bool, owned: contextlib.ExitStack) -> str:
    if job.run.server.urls:
        return job.run.run_dir  # another machine can share the run's folder, but not this one's memory
    if job.run.network.local_transports and os.path.isdir(job.weights_folder):
        return job.weights_folder
    room = 3 * size * servers_on_this_host(job.run, on_gpu)  # two exports, each with an untied head
    return scratch_in_memory(room, owned)
