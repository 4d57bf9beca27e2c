"""A real Slurm on hosts that are network namespaces. Its GPUs are dummy device files, and it uses no cgroups."""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from realsys.launch.local import LocalLauncher
from support.cluster import Hosts, can_make_hosts
from support.control import until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
needs_slurm = pytest.mark.skipif(
    not (all(map(shutil.which, PROGRAMS)) and can_make_hosts()),
    reason="it needs root, unshare, ip, and Debian's packages munge, slurmctld, slurmd and slurm-client",
)

CONFIG = """
ClusterName=test
SlurmctldHost=host0({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillWait=60
ReturnToService=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm(contextlib.ExitStack):
    """Each of `nodes` hosts has `gpus` GPUs, and a TMPDIR of its own. The first also runs slurmctld."""

    def __init__(self, nodes, gpus):
        super().__init__()
        with contextlib.ExitStack() as stack:
            self._launcher = stack.enter_context(contextlib.closing(LocalLauncher()))
            self.folder = Path(self._launcher.scratch_folder("/tmp"))  # short, for the paths of sockets
            (scratch := self.folder / "tmp").mkdir()
            self.hosts = stack.enter_context(Hosts(nodes, [scratch]))
            self._namespaces = [self._on(node, "readlink", "/proc/self/ns/net").strip() for node in range(nodes)]
            stack.callback(self._end_processes)
            path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
            self._env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "TMPDIR": str(scratch), "PATH": path}
            self._write_config(gpus)
            self._start_daemons()
            self.push(stack.pop_all())

    def run(self, *argv, env=None, node=0):
        """Run a command on a host, and return its output."""
        return self._on(node, *argv, env=os.environ | self._env | (env or {}))

    def submit(self, *args, folder, env=None):
        return self.run("env", f"--chdir={folder}", "sbatch", "--parsable", *args, env=env).strip()

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))

    def crash(self, node):
        self.hosts.connect(node, False)
        self._end_processes(node)

    def processes(self, node=None):
        """All that run on that host, or on any."""
        found, namespaces = [], self._namespaces if node is None else [self._namespaces[node]]
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") in namespaces:
                    found.append(process)
        return found

    def _on(self, node, *argv, **options):
        done = subprocess.run([*self.hosts.inside(node), *map(str, argv)], capture_output=True, text=True, **options)
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout

    def _write_config(self, gpus):
        addresses = self.hosts.addresses
        lines = [
            f"NodeName=host{node} NodeAddr={address} CPUs=16 RealMemory=16000 Gres=gpu:{gpus}\n"
            for node, address in enumerate(addresses)
        ]
        (self.folder / "slurm.conf").write_text(
            "".join(lines) + CONFIG.format(folder=self.folder, address=addresses[0])
        )
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/gpu[0-{gpus - 1}]\n")
        for index in range(gpus):
            os.mknod(self.folder / f"gpu{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
        for node in range(len(addresses)):  # as on Debian, a host's own name stands for a loopback address
            names = [f"{'127.0.1.1' if other == node else each} host{other}\n" for other, each in enumerate(addresses)]
            (hosts := self.folder / f"hosts{node}").write_text("127.0.0.1 localhost\n" + "".join(names))
            self._on(node, "mount", "--bind", hosts, "/etc/hosts")
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)

    def _start_daemons(self):
        def start(node, *argv):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self._launcher.spawn([*self.hosts.inside(node), *argv], self._env, **quiet)

        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        start(0, "munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files)
        until((self.folder / "munge.socket").exists)
        start(0, "slurmctld", "-D")
        for node in range(len(self.hosts.addresses)):
            start(node, "slurmd", "-D")
        until(lambda: set(self.run("sinfo", "--noheader", "--format=%T").split()) == {"idle"})

    def _end_processes(self, node=None):
        """slurmstepd detaches itself from slurmd, so jobs are found by their namespace."""
        for process in self.processes(node):
            with contextlib.suppress(psutil.Error):
                process.kill()
