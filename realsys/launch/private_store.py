"""The name store that a controller makes for itself when it is given none."""

import logging
import os
import shutil
import threading
from urllib.parse import quote

from realsys.launch.local import LocalLauncher, Process
from realsys.name_resolve import NameStoreError

logger = logging.getLogger(__name__)

START_SECONDS = 30.0
MAX_SOCKET_PATH = 100  # sockaddr_un holds 104 bytes on macOS and 108 on Linux


class PrivateStore:
    """A Redis from PATH on a Unix socket that only this user can reach, or else a folder of files."""

    def __init__(self, launcher: LocalLauncher) -> None:
        self._launcher = launcher
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        self._closing = False
        self._process: Process | None = None
        self._folder = launcher.scratch_folder()
        if self._program is None:
            self.url = f"file://{quote(self._folder)}"
            logger.info("name store: files, since neither redis-server nor valkey-server is on PATH")
            return
        if len(os.fsencode(self._folder)) + len("/redis") > MAX_SOCKET_PATH:
            self._folder = launcher.scratch_folder("/tmp")
        self.url = f"unix://{quote(self._folder)}/redis"
        self._start()
        logger.info("name store: a private %s", os.path.basename(self._program))

    def close(self) -> None:
        self._closing = True
        if self._process:
            self._process.terminate()

    def _start(self) -> None:
        options = ["--port", "0", "--unixsocket", f"{self._folder}/redis", "--save", "", "--dir", self._folder]
        # Redis overwrites its environment, in which the reaper would find it. So it waits until `spawn` has told the
        # reaper of its group, and never starts if this process is killed before that.
        waiting, go = os.pipe()
        with open(waiting, "rb") as stdin, open(go, "wb", 0) as signal:
            argv = ["/bin/sh", "-c", 'read go && exec "$@"', "sh", str(self._program), *options]
            self._process = process = self._launcher.spawn(argv, stdin=stdin)
            signal.write(b"\n")
        settled, ready, lines = threading.Event(), threading.Event(), []

        def monitor_server() -> None:
            with process.stdout, process.stderr:
                for line in process.stdout:
                    lines.append(line)
                    if b"ready to accept connections" in line.lower():
                        ready.set()
                        settled.set()
                lines.append(process.stderr.read())
            settled.set()
            process.exited.result()
            if ready.is_set() and not self._closing:
                logger.warning("the private name store ended; starting it again")
                self._start()  # the new server is empty; each name's owner restores it

        threading.Thread(target=monitor_server, name="realsys-redis", daemon=True).start()
        settled.wait(START_SECONDS)
        if not ready.is_set() and not self._closing:
            raise NameStoreError(f"{self._program} did not start:\n{b''.join(lines[-10:]).decode(errors='replace')}")
