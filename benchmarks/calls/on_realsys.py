import os

import realsys


class Echo(realsys.Worker):
    @realsys.command
    def echo(self, value):
        return value

    @realsys.command
    def pid(self):
        return os.getpid()


class System:
    def __init__(self):
        self.controller = realsys.make_controller("zmq", "benchmark", "calls")

    def start(self, name, count):
        self.controller.start(
            [realsys.WorkerGroup(name, f"{__file__}:Echo", count, on_failure="restart", backoff=0, max_restarts=99)]
        )
        self.names = self.controller.worker_names(name)
        return list(self.controller.group_request("pid", worker_names=self.names).values())

    def call(self):
        return self.controller.request(self.names[0], "echo", {"value": 1})

    def pipeline(self, count):
        futures = [self.controller.submit(self.names[0], "echo", {"value": 1}) for _ in range(count)]
        return [future.result() for future in futures]

    def fan_out(self):
        return list(self.controller.group_request("echo", {"value": 1}, worker_names=self.names).values())

    def pid_after_restart(self):
        return self.controller.request(self.names[0], "pid", retries=1)

    def close(self):
        self.controller.close()
