"""The controller: it spawns, configures, starts and supervises workers, and stops them however it exits."""

import asyncio
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, TypeVar

from realsys.addresses import is_listening
from realsys.control import registry, wire
from realsys.control.client import Args, Client
from realsys.control.directory import (
    LEASE_SECONDS,
    STORE_VARIABLE,
    Directory,
    RunRecord,
    check_name,
    controller_key,
    worker_order,
)
from realsys.control.group import WorkerGroup
from realsys.control.panel import Panel
from realsys.control.security import SECRET_VARIABLE, Secret
from realsys.control.server import Address, CommandServer, check_transport
from realsys.control.slurm_placer import SlurmPlacer
from realsys.control.supervisor import Supervisor
from realsys.errors import ConfigError, RealsysError
from realsys.launch import ray_cluster
from realsys.launch.hardware import Host
from realsys.launch.local import LocalLauncher
from realsys.launch.placement import LocalPlacer, Placer
from realsys.launch.private_store import PrivateStore
from realsys.launch.resources import raise_descriptor_limit
from realsys.launch.run_code import run_snapshot
from realsys.launch.slurm import AgentStep
from realsys.loading import sources_of
from realsys.name_resolve import NameExistsError, NameStore, open_store
from realsys.snapshot import CodeSnapshot

logger = logging.getLogger(__name__)

MAX_TIMEOUT_SECONDS = 1_000_000  # ZeroMQ counts milliseconds in 31 bits
SECRET_FOLDER_PREFIX = ".realsys-secret-"

T = TypeVar("T")


class Controller(Panel):
    """A panel that owns its workers. Its event loop has a thread of its own, so it also works inside another loop."""

    def __init__(
        self,
        experiment_name: str,
        trial_name: str,
        *,
        name_store: str | None = None,
        interface: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        heartbeat_timeout: float = 30.0,
        stop_timeout: float = 5.0,
    ) -> None:
        if registry.importing:
            raise ConfigError(
                "a worker imported a file that starts a controller; put that code under `if __name__ == '__main__':`"
            )
        check_name("an experiment's name", experiment_name)
        check_name("a trial's name", trial_name)
        for option, seconds in (("heartbeat_timeout", heartbeat_timeout), ("stop_timeout", stop_timeout)):
            if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
                raise ConfigError(f"{option} must be above 0 and at most {MAX_TIMEOUT_SECONDS:,} s, not {seconds}")
        raise_descriptor_limit()
        if log_dir is not None:
            Path(log_dir).mkdir(parents=True, exist_ok=True)
        self._pid, self._closed, self._failure_seen = os.getpid(), False, False
        with contextlib.ExitStack() as cleanup:
            self._launcher = cleanup.enter_context(contextlib.closing(LocalLauncher()))
            secret = Secret.for_new_run(self._secret_folder())
            url = name_store or os.environ.get(STORE_VARIABLE)
            self._shares_store = bool(url)
            self._placer, own_interface = self._make_placer(interface, secret, cleanup)
            if url:
                logger.info("name store: the given %s URL", url.partition(":")[0])
            self.name_store = url or cleanup.enter_context(contextlib.closing(PrivateStore(self._launcher))).url
            store = cleanup.enter_context(open_store(self.name_store))
            server = cleanup.enter_context(contextlib.closing(CommandServer(secret, own_interface)))
            incarnation = os.urandom(8).hex()
            run = RunRecord(
                experiment_name, trial_name, incarnation, server.address, secret.path, interface, heartbeat_timeout
            )
            super().__init__(Directory(self.name_store, run, store), secret)
            cleanup.callback(self._client.close)
            self.supervisor = Supervisor(
                self._placer,
                server,
                self._client,
                self._directory,
                None if log_dir is None else Path(log_dir),
                heartbeat_timeout,
                stop_timeout,
                on_change=lambda rows: None,
            )
            server.start(self.supervisor.answer_urgent)
            _claim(store, run)
            self._start_loop()
            self._cleanup = cleanup.pop_all()
        atexit.register(self.close)

    def start(self, groups: Iterable[WorkerGroup], timeout: float = 600.0) -> None:
        """Spawn the groups, configure them in order, start them in order, and return once all run.

        A worker has `timeout` seconds to join, and again to configure. If one fails, the run ends with WorkerFailed.
        """
        specs = [(group, registry.worker_spec(group.worker)) for group in groups]
        for group, _ in specs:  # refuse a config that can't be serialised before spawning anything
            wire.encode(b"", [group.config, dict(group.worker_config)])
        code = run_snapshot.get() or CodeSnapshot(self._launcher.scratch_folder())
        code.add(sources_of(each for group, spec in specs for each in (spec, *group.code)))
        self._run(self.supervisor.start(specs, code, timeout))

    def wait(self, timeout: float | None = None, groups: Iterable[str] | None = None) -> None:
        """Block until the workers (of `groups`) have ended. Raises WorkerFailed if a failure ended the run."""
        names = None if groups is None else [groups] if isinstance(groups, str) else list(groups)

        async def waiting() -> None:
            try:
                await asyncio.wait_for(self.supervisor.wait(names), timeout)
            except TimeoutError:
                live = [slot.name for slot in self.supervisor.slots.values() if not slot.task.done()]
                raise TimeoutError(f"still running after {timeout:g} s: {', '.join(live)}") from None

        self._run(waiting())

    def gpus(self) -> int:
        """How many GPUs there are to give to workers."""
        return self._placer.gpus()

    def scratch_folder(self, parent: str | None = None) -> str:
        """A new temporary folder, which is removed however the controller ends."""
        return self._launcher.scratch_folder(parent)

    def call_soon(self, callback: Callable[..., Any], *args: Any) -> None:
        """Run `callback` in the controller's event loop, where `supervisor` lives. Safe from any thread."""
        self._loop.call_soon_threadsafe(callback, *args)

    def controller_request(self, command: str, args: Args = None, timeout: float = 10.0) -> Any:
        if command == "status" and self._closed:
            return self.supervisor.rows()
        if command in ("status", "scale"):  # called directly, so that their errors keep their classes
            return self._run(getattr(self.supervisor, command)(**(args or {})))
        return super().controller_request(command, args, timeout)

    def stop(self) -> None:
        """End every worker: by request, then SIGTERM, then SIGKILL, `stop_timeout` seconds apart."""
        if not self._closed:
            self._run(self.supervisor.stop())

    def close(self) -> None:
        """Stop the workers, and release the name store and the sockets."""
        if self._closed or os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        with self._cleanup:  # if a second Ctrl-C interrupts this, the launcher still kills what is left
            closing = asyncio.run_coroutine_threadsafe(self.supervisor.close(), self._loop)
            self._closed = True
            try:
                self._thread.join()
            except KeyboardInterrupt:  # the loop must stop using the sockets before they are closed
                with contextlib.suppress(RuntimeError):  # the loop has already ended
                    self._loop.call_soon_threadsafe(self.supervisor._closed.set)
                self._sockets_released.wait(1)
                raise
            closing.cancel()

    def __exit__(self, kind: object = None, *exc_info: object) -> None:
        if kind is not None and not self._closed:
            asyncio.run_coroutine_threadsafe(self.supervisor.stop("interrupt"), self._loop)
        self.close()
        if kind is None and self.supervisor.failure and not self._failure_seen:
            raise self.supervisor.failure  # an unobserved failure must not look like success

    def _secret_folder(self) -> str:
        return self._launcher.scratch_folder()

    def _make_placer(
        self, interface: str | None, secret: Secret, cleanup: contextlib.ExitStack
    ) -> tuple[Placer, str | None]:
        """The placer that starts the workers, and the interface on which the controller itself listens."""
        return LocalPlacer(self._launcher), interface

    def _start_loop(self) -> None:
        ready, self._sockets_released = threading.Event(), threading.Event()

        async def main() -> None:
            self._loop = asyncio.get_running_loop()
            ready.set()
            await self.supervisor.serve()
            self._sockets_released.set()

        self._thread = threading.Thread(target=asyncio.run, args=(main(),), name="realsys-controller", daemon=True)
        self._thread.start()
        ready.wait()

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._closed:
            coroutine.close()
            raise RealsysError("the controller is closed")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except RealsysError as error:
            self._failure_seen |= error is self.supervisor.failure
            raise error from None

    # The controller holds its workers' addresses itself, so its own calls keep working while the name store is down.

    def _address(self, name: str) -> Address:
        return self.supervisor.address_of(name)

    def _names(self) -> list[str]:
        return sorted(self.supervisor.addresses.copy(), key=worker_order)


class RayController(Controller):
    """A controller that runs its workers on Ray.

    The cluster's `address` defaults to RAY_ADDRESS, then to the cluster that this machine is part of; if there
    is none, a local Ray is started. With `autoscaling`, missing resources are waited for, up to `start`'s timeout.
    """

    def __init__(
        self,
        experiment_name: str,
        trial_name: str,
        *,
        address: str | None = None,
        autoscaling: bool = False,
        **options: Any,
    ) -> None:
        self._ray_address, self._autoscaling = address, autoscaling
        super().__init__(experiment_name, trial_name, **options)

    def _make_placer(
        self, interface: str | None, secret: Secret, cleanup: contextlib.ExitStack
    ) -> tuple[Placer, str | None]:
        ray = cleanup.enter_context(ray_cluster.connected(self._ray_address, self._launcher))
        from realsys.launch.ray_placer import RayPlacer

        if interface is None and (others := ray_cluster.other_hosts(ray)):
            raise ConfigError(
                f"the Ray cluster has other hosts, such as {others[0]}, but realsys listens only on loopback by "
                "default. Set network.interface=auto (for a controller: interface='auto') to use each "
                "node's address in Ray, or name a network interface that all nodes have"
            )
        placer = RayPlacer(self._launcher.scratch_folder(), interface, self._autoscaling, self._adapt_env)
        cleanup.callback(placer.close)
        return placer, ray.util.get_node_ip_address() if interface == "auto" else interface

    def _adapt_env(self, env: dict[str, str]) -> str | None:
        """Edit `env` for a node that can't see our files. Returns the variable of a secret file to copy there."""
        if not self._shares_store:  # a private store can't be reached from there, so the controller answers lookups
            env[STORE_VARIABLE] = ""
        return None if os.environ.get(SECRET_VARIABLE) else SECRET_VARIABLE  # a user's own secret file is never copied


class SlurmController(Controller):
    """A controller that runs its workers on the nodes of the Slurm job in which it runs.

    All nodes must see `shared_folder`. The secret is kept in a private folder there, until the controller ends.
    """

    def __init__(
        self, experiment_name: str, trial_name: str, *, shared_folder: str | os.PathLike[str] = ".", **options: Any
    ) -> None:
        self._shared_folder, self._heartbeat = os.path.abspath(shared_folder), options.get("heartbeat_timeout", 30.0)
        super().__init__(experiment_name, trial_name, **options)

    def survey(self) -> list[Host]:
        """The memory and GPUs of the job's nodes."""
        return self._slurm.survey()

    def _secret_folder(self) -> str:
        return self._launcher.scratch_folder(self._shared_folder, SECRET_FOLDER_PREFIX)

    def _make_placer(
        self, interface: str | None, secret: Secret, cleanup: contextlib.ExitStack
    ) -> tuple[Placer, str | None]:
        step = cleanup.enter_context(contextlib.closing(AgentStep(self._launcher)))
        client = cleanup.enter_context(contextlib.closing(Client(secret)))
        self._slurm = SlurmPlacer(step, client, self._heartbeat, self._shares_store)
        return self._slurm, self._slurm.connect(interface, secret)


def _claim(store: NameStore, run: RunRecord) -> None:
    """Register the run's name in the store, unless a live controller holds that name."""
    key = controller_key(run.experiment, run.trial)
    try:
        store.add(key, run.to_json(), keepalive_ttl=LEASE_SECONDS)
    except NameExistsError:
        other = RunRecord.from_json(store.get(key))
        if other.address != run.address and is_listening(other.address.commands):
            raise ConfigError(
                f"{run.experiment}/{run.trial} is running, with its controller at {other.address.commands}; "
                "stop it, or choose another trial name"
            ) from None
        store.add(key, run.to_json(), keepalive_ttl=LEASE_SECONDS, replace=True)


def make_controller(controller_type: str, experiment_name: str, trial_name: str, **options: Any) -> Controller:
    """Make a controller, for use in a `with` block.

    The options are those of `Controller`, `RayController` or `SlurmController`.
    """
    check_transport(controller_type)
    if controller_type == "slurm":
        return SlurmController(experiment_name, trial_name, **options)
    if controller_type == "ray":
        return RayController(experiment_name, trial_name, **options)
    return Controller(experiment_name, trial_name, **options)
