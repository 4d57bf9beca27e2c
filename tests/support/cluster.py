"""Ray clusters of a test's own, on loopback or on hosts that are network namespaces."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from realsys.launch.local import LocalLauncher
from support.control import until

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
QUIET |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}


# With the setting that keeps Ray on loopback, `ray start` makes only heads. Ray's own test cluster has no such limit.
ON_LOOPBACK = """
import json, os, signal, sys
from ray.cluster_utils import Cluster
cluster, raylets = Cluster(), []
for options in json.loads(sys.argv[1]):
    os.environ.update(options.pop("env"))
    node = cluster.add_node(include_dashboard=False, dashboard_agent_listen_port=0, **options)
    raylets.append(node.all_processes["raylet"][0].process.pid)
print("ready", cluster.address, *raylets, flush=True)
signal.pause()
"""


class Loopback(contextlib.ExitStack):
    """Its nodes' GPUs are only numbers. Each node has the `env` of those before it, too."""

    def __init__(self, *nodes):
        super().__init__()
        launcher = self.enter_context(contextlib.closing(LocalLauncher()))
        env = QUIET | {"RAY_TMPDIR": launcher.scratch_folder("/tmp")}  # short, for the paths of its sockets
        env["HOME"] = env["RAY_TMPDIR"]
        Path(env["HOME"], "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata services
        said = _await_word(launcher.spawn([sys.executable, "-c", ON_LOOPBACK, json.dumps(nodes)], env), b"ready ")
        _, self.address, *self._raylets = said.split()

    def node_of(self, pid):
        ancestors = {str(each.pid) for each in psutil.Process(pid).parents()}
        return next(index for index, raylet in enumerate(self._raylets) if raylet in ancestors)


class Cluster(contextlib.ExitStack):
    """Nodes that `ray start` makes, each on one of `hosts`. The first is the head."""

    def __init__(self, hosts):
        super().__init__()
        self._hosts, self._launcher = hosts, self.enter_context(contextlib.closing(LocalLauncher()))
        address = f"{hosts.addresses[0]}:6379"
        self.env = QUIET | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_ADDRESS": address}
        self.env["RAY_TMPDIR"] = self._launcher.scratch_folder("/tmp")

    def add(self, number, **resources):
        head = ["--head", "--port=6379", "--include-dashboard=false"]
        argv = [*self._hosts.inside(number), str(Path(sys.executable).with_name("ray")), "start", "--block"]
        argv += [f"--address={self.env['RAY_ADDRESS']}"] if number else head
        argv += [f"--node-ip-address={self._hosts.addresses[number]}", f"--resources={json.dumps(resources)}"]
        argv += ["--num-cpus=1", f"--object-store-memory={80 << 20}"]
        _await_word(node := self._launcher.spawn(argv, self.env | {"PYTHONUNBUFFERED": "1"}), b"--block")
        return node


def _await_word(process, word):
    """The line that has it. All else that the process prints is read too, so that it never blocks."""
    said = []

    def note(pipe):
        with pipe:
            for line in pipe:
                said.append(line)

    for pipe in (process.stdout, process.stderr):
        threading.Thread(target=note, args=(pipe,), daemon=True).start()
    until(lambda: process.exited.done() or word in b"".join(said), 120)
    assert not process.exited.done(), b"".join(said).decode()
    return next(line for line in said if word in line).decode()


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
