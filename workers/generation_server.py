"""One inference server behind HTTP: the built-in engine, stepped by `poll`, or an SGLang or vLLM server."""

import contextlib
import gc
from concurrent.futures import Future
from functools import cached_property

from realsys import Poll, Worker, command
from realsys.config import Job
from realsys.launch.activity import loading_progress
from realsys.models.host_files import with_model
from realsys.peer_calls import register_with_manager
from realsys.protocol import ServerActivity, ServerInfo, Version
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends.broadcasts import BroadcastReceiver
from realsys.serving.backends.builtin import BuiltinBackend
from realsys.serving.backends.external import ExternalBackend
from realsys.weights.sync import Receiver


class GenerationServer(Worker):
    _backend: BuiltinBackend | ExternalBackend

    def configure(self, job: Job) -> None:
        self.worker_process.report_progress(loading_progress)
        job, process = with_model(job), self.worker_process
        key = process.secret.http_token
        http = HttpServer(bind(process.host, 0, key), key)
        self._owned.callback(http.close)
        host = process.host if job.run.network.local_transports else None  # None leaves only the network transport
        receiver = Receiver(process.secret, host, job.run.watchdog.heartbeat_timeout, relay_on=process.host)
        self._owned.callback(receiver.close)
        if job.run.server.backend == "builtin":
            self._backend = BuiltinBackend(job, self.worker_index, http, self.wake, receiver.receive, self._owned)
            self.engine = self._backend.engine
        else:
            index, broadcasts = self.worker_index, None
            if job.may_broadcast:
                broadcasts = BroadcastReceiver(job, index, process.secret, process.host)
                self._owned.callback(broadcasts.close)
            self._backend = ExternalBackend(job, index, http, self.wake, receiver.receive, self._owned, broadcasts)
        gc.freeze()  # a full collection over the objects made at start-up would stall a decode step
        self.url, relay = http.url, receiver.relay
        register_with_manager(
            self, "add_server", url=self.url, context=self._backend.info()["context"], relay=relay and relay.address
        )

    def poll(self) -> Poll:
        """The built-in backend swaps in a version that has arrived, and runs one step of the engine."""
        return Poll.BUSY if self._backend.poll() else Poll.IDLE

    @command
    def load(self, version: Version) -> "Future[float]":
        """Load a version of the weights. Answers with the probe's log-probability gap, once the version serves."""
        return self._backend.load(version)

    @command
    def sleep(self) -> "Future[None]":
        """Free the GPU's memory for a colocated trainer, until `wake_up`."""
        return self._backend.sleep()

    @command
    def wake_up(self) -> None:
        self._backend.wake_up()

    @command
    def info(self) -> ServerInfo:
        return {**self._backend.info(), "url": self.url}

    @command
    def doing(self) -> ServerActivity:
        info = self._backend.info()
        return {**info, "progress": info["generated"]}

    def teardown(self) -> None:
        self._owned.close()

    @cached_property
    def _owned(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()
