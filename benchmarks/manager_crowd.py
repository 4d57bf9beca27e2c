"""Simulated servers and rollout workers for `manager.py`, many to a process. They answer at once.

Each has the encrypted TCP sockets of a real one, so the manager can't tell that they share a process.
"""

import collections
import selectors
import threading
from concurrent.futures import Future

import zmq

import realsys
from realsys.control import wire
from realsys.control.channel import Channel
from realsys.control.server import _next_call

REPORT = {"outcome": "finished", "oldest": None, "failed_episodes": 0, "error": None}


class Crowd(realsys.Worker):
    def configure(self, config):
        self.secret = self.worker_process.secret
        self.context, self.selector, self.callers = zmq.Context(), selectors.DefaultSelector(), []
        self.context.max_sockets = 3 * config["count"] + 1
        self.counts, self.goal, self.reached, self.lock = collections.Counter(), {}, None, threading.Lock()
        self.held = set()
        manager = self.peers._address("gserver_manager/0").commands
        for index in range(config["count"]):
            peer = [f"{config['kind']}/{index}", self.listen(), self.listen()]
            if config["kind"] == "generation_server":
                url = f"http://127.0.0.1:1/{index}"
                self.enlist(manager, "add_server", peer=peer, url=url, context=8192, relay=peer[1])
            else:
                self.enlist(manager, "add_rollout_worker", peer=peer)
        threading.Thread(target=self.serve, daemon=True).start()

    @realsys.command
    def reach(self, **goal):
        """Answers once each of these things has happened at least that often."""
        with self.lock:
            self.goal, self.reached = goal, (reached := Future())
        self.check_goal()
        return reached

    def check_goal(self):
        with self.lock:
            if self.reached and all(self.counts[name] >= count for name, count in self.goal.items()):
                self.reached.set_result(dict(self.counts))
                self.reached = None

    def listen(self):
        channel = Channel(self.context, lambda: None)
        channel.socket.curve_publickey, channel.socket.curve_secretkey = self.secret.server_keys
        channel.socket.curve_server = True
        channel.socket.bind("tcp://127.0.0.1:0")
        channel.receive()  # arms the descriptor
        self.selector.register(channel.descriptor, selectors.EVENT_READ, channel)
        return channel.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def enlist(self, manager, command, **args):
        self.callers.append(socket := self.context.socket(zmq.DEALER))
        socket.curve_publickey, socket.curve_secretkey = self.secret.client_keys
        socket.curve_serverkey, socket.linger = self.secret.server_keys[0], 0
        socket.connect(manager)
        socket.send_multipart(wire.encode(bytes(wire.ID_BYTES), (command, args)))

    def serve(self):
        while True:
            for key, _ in self.selector.select():
                while call := _next_call(key.data):
                    call.run(getattr(self, f"on_{call.command.lstrip('_')}"), call.args)
            self.check_goal()

    def on_watch(self):
        self.counts["watched"] += 1
        return Future()

    def on_load(self, version):
        self.counts["loaded"] += 1
        return 0.0

    def on_reset(self):
        pass

    def on_run(self, lease, source, epoch, row, attempt, server, good_row):
        self.held.add(lease)
        self.counts["run"] += 1
        return REPORT

    def on_drop_many(self, leases):
        for lease in leases:
            self.held.remove(lease)
        self.counts["dropped"] += len(leases)
