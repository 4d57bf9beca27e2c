import os
import signal
import subprocess

from realsys.launch.local import shared_launcher
from support.control import Pythons, alive, finished, until


def test_a_childs_group_ends_with_it():
    process = shared_launcher().spawn(["sh", "-c", "sleep 300 & echo $!; exit 3"], stderr=subprocess.DEVNULL)
    with process.stdout:
        left = int(process.stdout.readline())
    assert process.exited.result(60) == process.kill() == 3
    until(lambda: not alive(left))


OWNER = """
import os, signal, sys
from realsys.control.usage import kill_children
from realsys.launch.local import shared_launcher

def own():
    print(shared_launcher().spawn(["sleep", "300"]).pid, shared_launcher().scratch_folder())

own()
if not os.fork():
    own()
    sys.exit()
os.wait()
print("the fork has ended")
input()
kill_children()  # as a worker does before a forced exit
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_process_and_its_fork_each_clean_up_only_their_own():
    with Pythons() as python:
        owner = python("-c", OWNER)
        (child, folder), (forks_child, forks_folder) = (owner.stdout.readline().split() for _ in range(2))
        assert owner.stdout.readline() == "the fork has ended\n"
        assert not alive(int(forks_child)) and not os.path.exists(forks_folder)
        assert alive(int(child)) and os.path.exists(folder)
        owner.stdin.write("\n")
        assert finished(owner)[0] == -signal.SIGKILL
    until(lambda: not os.path.exists(folder))
