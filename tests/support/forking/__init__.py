"""Forks the tests' Python processes from a template that has imported torch and the other large libraries.

Imports are most of the CPU time of a tiny run. After `install()`, `subprocess.Popen([sys.executable, ...])` asks the
template for a copy of itself, in pytest and in every process made this way. The copy is a true child of whoever asked,
with the arguments, environment, folder, descriptors and session that were asked for. It imports realsys itself.

A request that a copy could not honour gets a fresh interpreter, and so do all of that interpreter's descendants.
Copies share one hash seed, ignore MALLOC_*, and exit without tearing their modules down. Each has one idle child,
which is the template for its own children.
"""

import contextlib
import ctypes
import inspect
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

ROOM = 1 << 16  # bytes for a request, and so for a copy's arguments and environment
LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_CORE)
# The interpreter or a preloaded library reads these as it starts. The exceptions are applied in the copy.
_READ_AT_START = re.compile(
    r"(?!PYTHONPATH$|PYTHONUNBUFFERED$|TRANSFORMERS_VERBOSITY$|TRANSFORMERS_NO_ADVISORY_WARNINGS$)"
    r"(?!TORCHINDUCTOR_CACHE_DIR$)"  # importing torch._dynamo sets it, and only compiling reads it
    r"(?!PYTHONBREAKPOINT$)"  # Ray sets it, and only breakpoint() reads it
    r"(PYTHON|LD_|LC_|LANG$|TZ$|HOME$|XDG_CACHE_HOME$|OMP_|HF_|TRANSFORMERS_|TORCH|TRITON_)"
)
_PLAIN = {"executable": None, "preexec_fn": None, "shell": False, "close_fds": True, "umask": -1}
_PLAIN |= {"uid": None, "gid": None, "gids": None}
_PIPES = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_PR_SET_CHILD_SUBREAPER = 36

_execute_child = subprocess.Popen._execute_child
_lock = threading.Lock()
_start_variables = {}
enabled = True
template = None  # the socket to this process's template


def install():
    """Does nothing under REALSYS_TEST_FORK=0, off Linux, or beside a GPU, whose driver does not survive a fork."""
    if os.environ.get("REALSYS_TEST_FORK") != "0" and sys.platform == "linux" and not os.path.exists("/dev/nvidiactl"):
        _start_variables.update(_read_at_start(os.environ))
        subprocess.Popen._execute_child = _fork_or_execute
        os.register_at_fork(after_in_child=close)


def close():
    """The template ends when its socket closes, so also when this process is killed."""
    if template:
        template.close()


def _read_at_start(env):
    return {name: value for name, value in env.items() if _READ_AT_START.match(name)}


def _fork_or_execute(popen, *args):
    call = inspect.signature(_execute_child).bind(popen, *args).arguments
    request = enabled and _make_request(call)
    pid = request and _ask_template(*request)
    if not pid:
        return _execute_child(popen, *args)
    popen.pid, popen._child_created = pid, True
    popen._close_pipe_fds(*(call[name] for name in _PIPES))


def _make_request(call):
    """The message and the descriptors for the template, or None if only a fresh interpreter will do."""
    if any(call[name] != value for name, value in _PLAIN.items()) or not isinstance(call["args"], list | tuple):
        return None
    argv = [os.fsdecode(word) for word in call["args"]]
    given = os.environ if call["env"] is None else call["env"]
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    cwd = os.path.abspath(os.fsdecode(call["cwd"] or "."))
    command = argv[1 + (argv[1:2] == ["-P"]) :]
    if argv[:1] != [sys.executable] or not _suits_a_copy(command, cwd) or _read_at_start(env) != _start_variables:
        return None
    stdio = (call["p2cread"], call["c2pwrite"], call["errwrite"])
    descriptors = {fd: fd for fd in call["pass_fds"]} | {n: n if fd == -1 else fd for n, fd in enumerate(stdio)}
    request = {
        "argv": argv,
        "command": command,
        "env": env,
        "cwd": cwd,
        "descriptors": list(descriptors),
        "new_session": call["start_new_session"],
        "group": os.getpgrp() if call["process_group"] == -1 else call["process_group"],
        "ignored": [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "limits": [resource.getrlimit(limit) for limit in LIMITS],
        "cores": list(os.sched_getaffinity(0)),
        "umask": int(re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1], 8),
    }
    message = json.dumps(request).encode()
    return (message, list(descriptors.values())) if len(message) < ROOM and os.path.isdir(cwd) else None


def _suits_a_copy(command, cwd):
    match command:
        case ["-m", _, *_]:
            return True
        case ["-c", code, *_]:
            return "sys.modules" not in code  # a check of what gets imported
        case [script, *_]:  # the reaper imports next to nothing, and is what has to outlive the others
            return script.endswith(".py") and "reaper" not in script and os.path.isfile(os.path.join(cwd, script))
    return False


def _ask_template(message, descriptors):
    """The copy's pid, or None if the template has been killed."""
    global template
    if template and template.fileno() == -1:  # a plain fork, in which the lock may be held for ever
        return None
    with _lock:
        template = template or _start_template()
        reader, writer = os.pipe()
        # The template forks twice and the middle process ends, so the kernel hands the copy to this subreaper.
        with _as_subreaper(), open(reader, "rb") as reply:
            with contextlib.suppress(ConnectionError), open(writer, "wb"):
                socket.send_fds(template, [message], [writer, *descriptors])
            return int(reply.read() or 0) or None


@contextlib.contextmanager
def _as_subreaper():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def _start_template():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    tests = str(Path(__file__).parents[2])
    padding = " " * ROOM  # a copy writes its own arguments and environment over these
    argv = [sys.executable, "-P", "-m", f"{__name__}.template", padding]
    env = _start_variables | {"PATH": os.defpath, "PYTHONPATH": tests, "PADDING": padding}
    with theirs:
        stdio = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        os.posix_spawn(sys.executable, argv, env, file_actions=stdio)
    assert ours.recv(1), "the template failed to start; REALSYS_TEST_FORK=0 runs the tests without one"
    return ours
