"""One inference server: the built-in engine, stepped by `poll`, behind HTTP."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from realsys import Poll, Worker, command
from realsys.models.loading import choose_device, choose_dtype, load_model
from realsys.models.tokenizer import load_tokenizer
from realsys.runs.config import Job
from realsys.runs.peers import enlist
from realsys.serving import sglang
from realsys.serving.engine import Engine
from realsys.serving.frontend import Frontend
from realsys.weights.files import receive
from realsys.weights.probe import check_probe
from realsys.weights.version import ProbeMismatch, Version, WeightsRefused


class GenerationServer(Worker):
    _frontend: Frontend | None = None

    def configure(self, job: Job) -> None:
        run = job.run
        servers = run.workers["generation_server"].count
        device = choose_device(1 + self.worker_index)  # the first is the trainer's
        alone = device.type == "cuda" and servers < torch.cuda.device_count()
        self.engine = Engine(
            load_model(job.model_folder, choose_dtype(run.dtype, device), device),
            **run.server.model_dump(exclude={"backend", "tensor_parallel"}),
            memory_share=0.8 if alone else 0.25 / servers,
        )
        self.engine.version = None  # the run may be far past the weights in the model's folder
        if not self.engine.batched:
            print("this architecture takes the plain path, which generates one sequence at a time")
        self._reader = ThreadPoolExecutor(1, "realsys-weights")
        self._arrivals: collections.deque[tuple[Version, Future[dict[str, Tensor]], Future[float]]] = (
            collections.deque()
        )
        self._frontend = Frontend(self.engine, load_tokenizer(job.model_folder), self.wake)
        server = self._realsys_runtime.server
        self.url = self._frontend.start(sglang.routes(self._frontend), server.host, server.secret.http_token)
        enlist(self, "add_server", url=self.url, context=self.engine.context)

    def poll(self) -> Poll:
        assert self._frontend
        while self._arrivals and self._arrivals[0][1].done():
            self._take(*self._arrivals.popleft())
        self._frontend.announce(self.engine.step())
        return Poll.BUSY if self.engine.busy else Poll.IDLE

    @command
    def load(self, version: Version) -> "Future[float]":
        """Read and check a version while the old one serves, then swap. Answers with the probe's gap."""
        reply: Future[float] = Future()
        reading = self._reader.submit(receive, version, self.engine.weights)
        self._arrivals.append((version, reading, reply))
        reading.add_done_callback(lambda _: self.wake())
        return reply

    @command
    def info(self) -> dict[str, object]:
        engine = self.engine
        return {
            "url": self.url,
            "context": engine.context,
            "version": engine.version,
            "running": len(engine.running),
            "waiting": len(engine.waiting),
            "generated": engine.generated,
        }

    @command
    def doing(self) -> dict[str, int]:
        return {"progress": self.engine.generated}

    def teardown(self) -> None:
        if self._frontend:
            self._frontend.close()

    def _take(self, version: Version, reading: "Future[dict[str, Tensor]]", reply: "Future[float]") -> None:
        try:
            self.engine.swap(reading.result(), version["number"])
            reply.set_result(check_probe(version, self.engine.score(version["probe_ids"]), self.engine.model.dtype))
        except WeightsRefused as error:
            reply.set_exception(error)
        except ProbeMismatch as error:
            self.engine.version = None
            reply.set_exception(error)
