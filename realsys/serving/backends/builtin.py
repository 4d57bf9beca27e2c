"""The built-in engine as a run's server."""

import collections
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from realsys.config import Job
from realsys.config.devices import SERVER
from realsys.memory.entry_points import engine_options, own_memory, plan_in_worker
from realsys.models.attention import PlainPath
from realsys.models.cpu.cores import Cores
from realsys.models.tokenizer import load_tokenizer
from realsys.profiling import Tracer
from realsys.protocol import ProbeMismatch, ServerInfo, Version, WeightsRefused
from realsys.serving.api import sglang
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import HttpServer
from realsys.serving.engine import Prepared
from realsys.serving.engine.opening import open_engine
from realsys.serving.engine.sharded_weights import ScatteringAssembler
from realsys.serving.engine.sleep import PARTS
from realsys.weights.probe import check_probe
from realsys.weights.sync import Receive


class BuiltinBackend:
    def __init__(
        self, job: Job, index: int, http: HttpServer, wake: Callable[[], None], receive: Receive, owned: ExitStack
    ) -> None:
        run, self._receive = job.run, receive
        first = run.first_device(index)
        plan = plan_in_worker(job, SERVER, index, lambda: own_memory(first))
        options = engine_options(plan, run.server)
        self.engine, self._adapter = open_engine(
            job.model_folder, plan.dtype, owned, first_device=first, trainer=run.trainer, **options
        )
        self.engine.version = None  # serve nothing yet: a resumed run is ahead of the weights in the folder
        if isinstance(path := self.engine.path, PlainPath):
            print(f"the model takes the plain path, which generates one sequence at a time, because {path.reason}")
        self._wake, self._reader = wake, ThreadPoolExecutor(1, "realsys-weights")
        self._pending_versions = collections.deque[tuple[Version, Future[float]]]()
        # Only the first pending version is prepared, since the memory plan has room for one staged copy.
        self._preparing: Future[Prepared] | None = None
        self._sleep_requests: list[Future[None]] = []  # calls to `sleep` that wait for the pending versions
        self._drains = run.server.drain_for_updates
        self.engine.cores = Cores(self.engine.device, job.weights_folder, 1 + index)
        owned.callback(self.engine.cores.release)
        self._tracer = Tracer(run.profile.steps, run.run_dir, f"server_{index}", self.engine.device)
        owned.callback(self._tracer.close)
        self._frontend = Frontend(self.engine, load_tokenizer(job.model_folder, job.weights_folder), http, wake)
        http.start(sglang.routes(self._frontend))

    def poll(self) -> bool:
        while self._preparing and self._preparing.done():
            if self._drains and not self.engine.drained and not self._preparing.exception():
                self.engine.paused = "draining"
                break
            self.engine.paused = None
            self._swap_and_probe(self._preparing, *self._pending_versions.popleft())
            self._preparing = None
            self._prepare_next()
        while self._sleep_requests and not self._pending_versions:
            self.engine.sleep(PARTS)
            self._sleep_requests.pop().set_result(None)
        if self.engine.busy and isinstance(self.engine.version, int):
            self._tracer.before_pass(self.engine.version)
        return self._frontend.poll() or bool(self.engine.paused)

    def load(self, version: Version) -> Future[float]:
        """Receive and check a version while the old one serves. Then swap, and probe it."""
        self.engine.wake(PARTS)
        reply: Future[float] = Future()
        self._pending_versions.append((version, reply))
        self._prepare_next()
        return reply

    def sleep(self) -> Future[None]:
        """Offload weights and KV cache, after any pending version is loaded. Requests wait, and keep their tokens."""
        self._sleep_requests.append(Future())
        return self._sleep_requests[-1]

    def wake_up(self) -> None:
        """Wake the engine up, and cancel any sleep that has not begun."""
        while self._sleep_requests:
            self._sleep_requests.pop().set_result(None)
        self.engine.wake(PARTS)

    def info(self) -> ServerInfo:
        engine = self.engine
        return ServerInfo(
            context=engine.context,
            version=engine.version,
            asleep=bool(engine.asleep),
            running=len(engine.running),
            waiting=len(engine.waiting),
            generated=engine.generated,
            preempted=engine.preempted,
        )

    def _prepare_next(self) -> None:
        if self._pending_versions and not self._preparing:
            self._preparing = self._reader.submit(
                self.engine.cores.run_on_spare_core, self._prepare, self._pending_versions[0][0]
            )
            self._preparing.add_done_callback(lambda _: self._wake())

    def _prepare(self, version: Version) -> Prepared:
        engine, weights = self.engine, self.engine.weights
        current = {name: weights[name] for name in (self._adapter or engine).weights}
        if not engine.ranks:
            return engine.prepare(self._receive(version, current))
        self._receive(version, current, functools.partial(ScatteringAssembler, new := engine.ranks.weights.stage()))
        return engine.prepare(new)

    def _swap_and_probe(self, preparing: Future[Prepared], version: Version, reply: Future[float]) -> None:
        try:
            self.engine.swap(preparing.result(), version["number"])
            # No step runs between the swap and the probe, so a version that fails the probe samples nothing.
            reply.set_result(check_probe(version, self.engine.probe(version["probe_ids"]), self.engine.model.dtype))
        except WeightsRefused as error:
            reply.set_exception(error)
        except ProbeMismatch as error:
            self.engine.version = None
            reply.set_exception(error)
