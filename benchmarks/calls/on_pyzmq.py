"""The floor: a bare socket pair with msgpack. No encryption, no deadline, and no notice of a death."""

import subprocess
import sys

import msgpack
import zmq


class System:
    def start(self, name, count):
        self.server = subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True)
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.rcvtimeo = 10_000
        self.socket.connect(f"tcp://127.0.0.1:{int(self.server.stdout.readline())}")
        return [self.server.pid]

    def call(self):
        self.socket.send(msgpack.packb(["echo", {"value": 1}]))
        return msgpack.unpackb(self.socket.recv())

    def close(self):
        self.server.kill()
        self.server.wait()


if __name__ == "__main__":
    socket = zmq.Context.instance().socket(zmq.ROUTER)
    socket.rcvtimeo = 60_000
    print(socket.bind_to_random_port("tcp://127.0.0.1"), flush=True)
    while True:
        peer, request = socket.recv_multipart()
        socket.send_multipart([peer, msgpack.packb(msgpack.unpackb(request)[1]["value"])])
