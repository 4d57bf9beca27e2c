"""One inference server behind HTTP: the built-in engine, stepped by `poll`, or an SGLang or vLLM server."""

import contextlib
import gc
from concurrent.futures import Future
from functools import cached_property

import torch

from realsys import Poll, Worker, command
from realsys.config import Job
from realsys.models.host_files import with_model
from realsys.protocol import Version, register_with_manager
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends.builtin import BuiltinBackend
from realsys.serving.backends.external import ExternalBackend
from realsys.weights.receiver import Receiver
from realsys.weights.transports.relay import Relay


class GenerationServer(Worker):
    _host: BuiltinBackend | ExternalBackend

    def configure(self, job: Job) -> None:
        job, server = with_model(job), self.worker_process
        http = HttpServer(bind(server.host, 0, key := server.secret.http_token), key)
        self._owned.callback(http.close)
        host = server.host if job.run.network.weights == "auto" else None
        relay = None
        # For a GPU, relaying takes a copy of the weights on the host, which a run's only server can do without.
        if job.run.workers["generation_server"].count > 1 or not torch.cuda.is_available():
            relay = self._owned.enter_context(contextlib.closing(Relay(server.secret, server.host)))
        receiver = Receiver(server.secret, host, job.run.watchdog.heartbeat_timeout, relay)
        self._owned.callback(receiver.close)
        if job.run.server.backend == "builtin":
            self._host = BuiltinBackend(job, self.worker_index, http, self.wake, receiver.receive, self._owned)
            self.engine = self._host.engine
        else:
            self._host = ExternalBackend(job, self.worker_index, http, self.wake, receiver.receive, self._owned)
        gc.freeze()  # a full collection over what loading the model has imported would hold a decode step up
        self.url = http.url
        register_with_manager(
            self, "add_server", url=self.url, context=self._host.info()["context"], relay=relay and relay.address
        )

    def poll(self) -> Poll:
        return Poll.BUSY if self._host.poll() else Poll.IDLE

    @command
    def load(self, version: Version) -> "Future[float]":
        """Answers with the probe's gap, once the version serves."""
        return self._host.load(version)

    @command
    def sleep(self) -> "Future[None]":
        return self._host.sleep()

    @command
    def rise(self) -> None:
        self._host.rise()

    @command
    def info(self) -> dict[str, object]:
        return {"url": self.url, **self._host.info()}

    @command
    def doing(self) -> dict[str, object]:
        return (info := self._host.info()) | {"progress": info["generated"]}

    def teardown(self) -> None:
        self._owned.close()

    @cached_property
    def _owned(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()
