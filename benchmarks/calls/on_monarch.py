import os

from monarch.actor import Actor, endpoint, this_host


class Echo(Actor):
    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def pid(self):
        return os.getpid()


class System:
    def start(self, name, count):
        self.processes = this_host().spawn_procs({"workers": count})
        self.actor = self.processes.spawn(name, Echo)
        return [self.actor.pid.call_one().get()]

    def call(self):
        return self.actor.echo.call_one(1).get()

    def close(self):
        self.processes.stop().get()
