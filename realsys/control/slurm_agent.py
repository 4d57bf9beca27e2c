"""The task that srun starts on each node of a job. It runs that node's workers as its children.

The controller tells this agent where to listen over srun's stdin and stdout, and then calls it like a worker.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from typing import Any

from realsys.addresses import address_towards
from realsys.control.security import Secret
from realsys.control.server import CommandServer, IncomingCall
from realsys.errors import ConfigError, RealsysError
from realsys.launch.hardware import survey_node
from realsys.launch.placement import visible_gpus
from realsys.launch.remote import NodeProcesses
from realsys.launch.signals import unclaimed_signals
from realsys.launch.slurm import MESSAGE_PREFIX


class SlurmAgent(NodeProcesses):
    def gpus(self) -> list[str]:
        return visible_gpus()

    def survey(self) -> Any:
        return survey_node({"GPU": len(visible_gpus())})

    def answer(self, call: IncomingCall) -> "Future[Any]":
        """Run the call in a thread of its own, since `read` waits for output."""
        reply: Future[Any] = Future()

        def run() -> None:
            try:
                reply.set_result(getattr(self, call.command)(*call.args["args"]))
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return reply


def _tell_controller(**message: Any) -> None:
    message |= {"index": int(os.environ["SLURM_PROCID"]), "host": socket.gethostname()}
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"{MESSAGE_PREFIX}{json.dumps(message)}\n".encode())


def _listen(secret_file: str, interface: str | None, controller_address: str) -> CommandServer:
    if not os.path.exists(secret_file):
        raise ConfigError(
            f"{secret_file} does not exist. Its folder must be on storage that all of the job's nodes share"
        )
    return CommandServer(Secret(secret_file), address_towards(controller_address) if interface == "auto" else interface)


def main() -> None:
    # Slurm ends a step when its task ends. So the agent outlives a signal, for as long as the trainer checkpoints.
    for number in unclaimed_signals():
        signal.signal(number, lambda number, frame: _tell_controller(signal=number))
    _tell_controller(launch_address=os.environ["SLURM_LAUNCH_NODE_IPADDR"])
    if not (line := sys.stdin.readline()):
        return
    with contextlib.ExitStack() as cleanup:
        try:
            server = cleanup.enter_context(contextlib.closing(_listen(**json.loads(line))))
        except (RealsysError, OSError) as error:
            _tell_controller(error=str(error))
        else:
            server.start(SlurmAgent().answer)
            _tell_controller(endpoint=server.address.urgent, address=server.host)
        sys.stdin.read()  # until the controller ends


if __name__ == "__main__":
    main()
