"""The template process, and how a copy of it becomes the process that was asked for. Its socket is its stdin."""

import atexit
import builtins
import contextlib
import ctypes
import fcntl
import gc
import importlib
import io
import json
import os
import resource
import runpy
import signal
import socket
import sys
import tempfile
import threading
import types

from support import forking
from support.forking.preload import preload

_GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_MAX_DESCRIPTORS = 253  # the kernel's limit for one message


def serve(channel):
    """Returns only in a copy, with its request, the pipe for its pid, and the descriptors that it is to have."""
    for number in _GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # they are meant for the owner, and the template ends with the owner
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, forking.ROOM, _MAX_DESCRIPTORS)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            if os.fork():
                os._exit(0)
            channel.close()
            return json.loads(message), descriptors[0], descriptors[1:]
        os.waitpid(middle, 0)
        # The asker reads the pipe to its end, so it goes on only now that the copy is its child.
        for descriptor in descriptors:
            os.close(descriptor)


def make_copy(channel):
    """Returns the request, in a copy that has its descriptors and a template of its own."""
    while True:
        request, reply, received = serve(channel)
        if request["new_session"]:
            os.setsid()
        else:
            os.setpgid(0, request["group"])
        ours, channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if own_template := os.fork():
            break
        for descriptor in (reply, ours.detach(), *received):
            os.close(descriptor)
    channel.close()
    for limit, values in zip(forking.LIMITS, request["limits"], strict=True):
        resource.setrlimit(limit, values)
    targets = request["descriptors"]
    reply, ours, *received = [_move_above(max(targets), each) for each in (reply, ours.detach(), *received)]
    for descriptor, target in zip(received, targets, strict=True):
        os.dup2(descriptor, target)
        os.close(descriptor)
    forking.template = socket.socket(fileno=ours)
    atexit.register(_end_template, own_template)
    _set_environment(request["argv"], request["env"])
    _set_process_state(request)
    os.write(reply, str(os.getpid()).encode())
    os.close(reply)
    return request


def _move_above(floor, descriptor):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, floor + 1)
    os.close(descriptor)
    return moved


def _end_template(pid):
    with contextlib.suppress(ChildProcessError):  # reaped already, or this process is a plain fork
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _set_environment(argv, env):
    """Also where /proc shows them, since realsys finds its processes by a mark in their environment."""
    os.environ.clear()
    ctypes.CDLL(None).clearenv()
    os.environ.update(env)
    with open("/proc/self/stat") as file:
        bounds = [int(field) for field in file.read().rpartition(")")[2].split()[45:49]]
    for (start, end), words in ((bounds[:2], argv), (bounds[2:], map("=".join, env.items()))):
        ctypes.memmove(start, b"\0".join(map(os.fsencode, words)).ljust(end - start, b"\0"), end - start)


def _set_process_state(request):
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.sched_setaffinity(0, request["cores"])
    for number in _GROUP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])


def _open_streams():
    unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        old, raw = getattr(sys, name), unbuffered and name != "stdin"
        binary = open(descriptor, "wb" if descriptor else "rb", 0 if raw else -1, closefd=False)  # noqa: SIM115
        by_line = not unbuffered and (name == "stderr" or binary.isatty())
        stream = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", by_line, unbuffered)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def run(request):
    """Does what the interpreter does between its start and the first line of the program."""
    _open_streams()
    tempfile.tempdir = None
    sys.modules["numpy.random"].seed()
    sys.path[:0] = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    sys.orig_argv, (first, *rest) = request["argv"], request["command"]
    if request["argv"][1] != "-P":
        sys.path.insert(0, {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(os.path.realpath(first))))
    sys.argv = [first, *rest[first in ("-m", "-c") :]]
    if first == "-m":
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


def run_and_exit(request):
    """Ends as the interpreter does, but leaves the modules alone: tearing them down takes 0.7 s of CPU."""
    code, interrupted = 0, False
    try:
        run(request)
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        code, interrupted = 1, isinstance(error, KeyboardInterrupt)
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        vars(sys.modules["__main__"]).clear()  # closes the files that a script has left open
        for stream in (sys.stdout, sys.stderr):
            if stream and not stream.closed:
                stream.flush()
    except OSError:
        code = 120  # the interpreter's code for a failed flush
    finally:
        ctypes.CDLL(None).fflush(None)
        if interrupted:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        os._exit(code)


if __name__ == "__main__":
    sys.path.remove(os.environ["PYTHONPATH"])
    forking.install()
    gc.disable()
    preload()
    gc.freeze()  # a collection in a copy would otherwise write to every shared page
    gc.enable()
    channel = socket.socket(fileno=os.dup(0))
    for descriptor in (0, 2):
        os.dup2(1, descriptor)  # /dev/null, so that no template holds a pipe open
    for name in ("support", "support.forking", "support.forking.preload"):
        del sys.modules[name]  # a copy's program may have a `support` of its own
    channel.send(b"1")
    run_and_exit(make_copy(channel))
