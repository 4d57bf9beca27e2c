"""Ray clusters of a test's own, on loopback or on hosts that are network namespaces."""

import contextlib
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from control_support import refusing_port, until
from realsys.launch.local import LocalLauncher

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
QUIET |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}


class Cluster(contextlib.ExitStack):
    """Its nodes' GPUs are only numbers."""

    def __init__(self, host="127.0.0.1"):
        super().__init__()
        self.launcher = self.enter_context(contextlib.closing(LocalLauncher()))
        with refusing_port() as self._port:
            self.address, self.nodes = f"{host}:{self._port}", []

    def add(self, *flags, env=None, host="127.0.0.1", inside=()):
        head = ["--head", f"--port={self._port}", "--include-dashboard=false"]
        head.append(f"--temp-dir={self.launcher.scratch_folder('/tmp')}")
        argv = [*inside, str(Path(sys.executable).with_name("ray")), "start", "--block", f"--node-ip-address={host}"]
        argv += [f"--address={self.address}"] if self.nodes else head
        argv += ["--num-cpus=1", f"--object-store-memory={80 << 20}", "--dashboard-agent-listen-port=0"]
        argv += ["--min-worker-port=0", "--max-worker-port=0", *flags]
        self.nodes.append(node := self.launcher.spawn(argv, QUIET | {"PYTHONUNBUFFERED": "1"} | (env or {})))
        said = []
        for pipe in (node.stdout, node.stderr):
            threading.Thread(target=_note, args=(pipe, said), daemon=True).start()
        until(lambda: node.exited.done() or b"--block" in b"".join(said), 120)
        assert not node.exited.done(), b"".join(said).decode()
        return node


def _note(pipe, said):
    with pipe:
        for line in pipe:
            said.append(line)


def node_of(pid, nodes):
    ancestors = {each.pid for each in psutil.Process(pid).parents()}
    return next(index for index, node in enumerate(nodes) if node.pid in ancestors)


class Hosts(contextlib.ExitStack):
    """Network namespaces on a bridge in the first one's. Nothing joins them to this machine's own network."""

    def __init__(self, count, hidden):
        """All but the first have their own /dev/shm, and see nothing in the folders `hidden`."""
        super().__init__()
        self.addresses, self._holders = [f"10.77.0.{number + 1}" for number in range(count)], []
        for number, address in enumerate(self.addresses):
            private = [f"mount -t tmpfs tmpfs {shlex.quote(str(each))}" for each in ("/dev/shm", *hidden) if number]
            script = " && ".join([f"hostname host{number}", "ip link set lo up", *private, "echo ready", "exec cat"])
            argv = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script]
            holder = self.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline() == b"ready\n"
            self._holders.append(holder)
            if number:
                self.ip(0, f"link add to{number} type veth peer name eth0 netns {holder.pid}")
                self.ip(0, f"link set to{number} master eth0 up")
            else:
                self.ip(0, "link add eth0 address 02:00:00:00:00:01 type bridge")
            self.ip(number, f"addr add {address}/24 dev eth0")
            self.ip(number, "link set eth0 up")
            self.ip(number, "route add default dev eth0")  # Ray learns its address from the default route

    def inside(self, number):
        return ["nsenter", f"--target={self._holders[number].pid}", "--net", "--mount", "--uts"]

    def ip(self, number, words):
        subprocess.run([*self.inside(number), "ip", *words.split()], check=True)

    def connect(self, number, connected):
        """Cut off, a host's packets vanish, and neither side is told."""
        self.ip(0, f"link set to{number} {'master eth0' if connected else 'nomaster'}")


def can_make_hosts():
    return (
        os.geteuid() == 0
        and not subprocess.run(["sh", "-c", "unshare --net --mount --uts ip link"], capture_output=True).returncode
    )
