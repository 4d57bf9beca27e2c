"""One server of a named model. The name of its group is the model's."""

import contextlib
import gc
from functools import cached_property

from realsys import Poll, Worker, command
from realsys.config import Job
from realsys.launch.activity import loading_progress
from realsys.memory.entry_points import plan_named_in_worker
from realsys.models.host_files import named_model_folder
from realsys.models.named import server_key
from realsys.protocol import ServerActivity
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.named_server import NamedServer


class NamedModelServer(Worker):
    def configure(self, job: Job) -> None:
        self.worker_process.report_progress(loading_progress)
        name = self.worker_name.rpartition("/")[0]
        folder, key = named_model_folder(job, name), server_key(self.worker_process.secret.http_token, name)
        self._http = HttpServer(bind(self.worker_process.host, 0, key), key)
        self._owned.callback(self._http.close)
        plan = plan_named_in_worker(job, name, folder)
        servers = [f"{group}/{index}" for group, each in job.run.models.items() for index in range(each.count)]
        cores = job.weights_folder, -1 - servers.index(self.worker_name)  # generation servers count from the front
        self._server = NamedServer(name, folder, job.run.models[name], plan, self._http, self.wake, self._owned, cores)
        gc.freeze()  # a full collection over the objects made at start-up would stall a decode step

    def poll(self) -> Poll:
        return Poll.BUSY if self._server.poll() else Poll.IDLE

    @command
    def url(self) -> str:
        return self._http.url

    @command
    def doing(self) -> ServerActivity:
        return self._server.activity()

    def teardown(self) -> None:
        self._owned.close()

    @cached_property
    def _owned(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()
