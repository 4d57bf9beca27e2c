import os

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import ray


class System:
    def __init__(self):
        ray.init(include_dashboard=False, log_to_driver=False)

    def start(self, name, count):
        @ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
        class Echo:
            def echo(self, value):
                return value

            def pid(self):
                return os.getpid()

        self.actors = [Echo.remote() for _ in range(count)]
        return ray.get([actor.pid.remote() for actor in self.actors])

    def call(self):
        return ray.get(self.actors[0].echo.remote(1))

    def pipeline(self, count):
        return ray.get([self.actors[0].echo.remote(1) for _ in range(count)])

    def fan_out(self):
        return ray.get([actor.echo.remote(1) for actor in self.actors])

    def pid_after_restart(self):
        return ray.get(self.actors[0].pid.remote())

    def close(self):
        ray.shutdown()
