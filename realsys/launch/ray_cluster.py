"""Joining or starting a Ray cluster, and whether a set of workers fits it."""

import collections
import contextlib
import ipaddress
import logging
import os
import re
import shutil
import signal
import site
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from realsys.addresses import is_listening
from realsys.errors import ConfigError, needs
from realsys.launch.hardware import Host, survey_node
from realsys.launch.local import LocalLauncher
from realsys.launch.placement import Place, describe
from realsys.launch.ray_host import HOME_VARIABLE

logger = logging.getLogger(__name__)

TOKEN_AUTH_RELEASE = (2, 61)  # the first Ray release that is known to require a token by default
CONNECT_SECONDS = 5.0
SURVEY_SECONDS = 120.0
SETTLE_SECONDS = 3.0  # Ray's count of what is free lags behind an actor's end


@contextlib.contextmanager
def connected(address: str | None, launcher: LocalLauncher) -> Iterator[Any]:
    """Connect to Ray and yield the `ray` module. If the program is connected already, that connection is left open."""
    address = _choose_address(address or os.environ.get("RAY_ADDRESS"))
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address is None:  # Ray reads this on import; without it, a Ray that we start listens on the network
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # Otherwise Ray's process titles overwrite the environment variable by which the reaper finds them.
        os.environ.setdefault("SPT_NOENV", "1")
    with needs("ray"):
        import ray

    if ray.is_initialized():
        yield ray
        return
    if not address:
        _check_token_auth(ray.__version__)
    options: dict[str, Any] = {} if address else {"include_dashboard": False, "object_store_memory": 1 << 27}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        # The reaper adopts Ray's processes: if the driver is killed, Ray's agents would stay for a minute.
        with launcher.adopting(), contextlib.nullcontext() if address else _temporary_home(launcher):
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        failure = f"at {address} could not be joined" if address else "did not start"
        raise ConfigError(f"Ray {failure}: {error}") from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's handler would exit without a checkpoint
    logger.info("Ray: %s", f"the cluster at {address}" if address else "started on this machine")
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_token_auth(version: str) -> None:
    """Without a token, any user of this machine could run code as ours through a Ray that we start."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < TOKEN_AUTH_RELEASE and os.environ.get("RAY_AUTH_MODE") != "disabled":
        raise ConfigError(
            f"a Ray {version} that realsys starts could be used by any user of this machine. Upgrade to Ray "
            f"{'.'.join(map(str, TOKEN_AUTH_RELEASE))}, give ray.address, or accept that with RAY_AUTH_MODE=disabled"
        )


@contextlib.contextmanager
def _temporary_home(launcher: LocalLauncher) -> Iterator[None]:
    """Start Ray under a temporary HOME that holds an empty cluster config.

    Without such a config, a starting head node queries the cloud providers' metadata services, even with usage
    statistics off. The user's Ray token and Python packages stay available, and workers get the real HOME back.
    """
    home, temporary = Path.home(), Path(launcher.scratch_folder())
    (temporary / "ray_bootstrap_config.yaml").write_text("{}")
    _copy_token(home, temporary)
    changes = {"HOME": str(temporary), HOME_VARIABLE: str(home), "PYTHONUSERBASE": site.getuserbase()}
    before = {name: os.environ[name] for name in changes.keys() & os.environ.keys()}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
        _copy_token(temporary, home)  # Ray may have just created a token, which this process uses from now on


def _copy_token(source: Path, target: Path) -> None:
    token = Path(".ray", "auth_token")
    with contextlib.suppress(OSError):  # a home that can't be written to
        if (source / token).exists() and not (target / token).exists():
            (target / token).parent.mkdir(0o700, exist_ok=True)
            shutil.copy(source / token, target / token)


def _choose_address(address: str | None) -> str | None:
    """The cluster to join, or None to start one. Ray itself would try a dead address for minutes."""
    if address == "local":
        return None
    if address in (None, "auto"):
        address_file = Path(
            os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster"
        )
        last = address_file.read_text().strip() if address_file.is_file() else None  # written by `ray start`
        return last if last and is_listening(last, CONNECT_SECONDS) else address
    assert address
    if "://" in address:
        raise ConfigError(f"Ray's address {address!r} is a Ray Client URL. Run on a cluster node, and give HOST:PORT")
    if not is_listening(address, CONNECT_SECONDS):
        raise ConfigError(f"no Ray cluster answers at {address!r}; its address is the head's HOST:PORT")
    return address


def live_nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def survey_nodes(ray: Any) -> list[Host]:
    """The hardware of the nodes that answer, without the GPUs that Ray has given to other jobs.

    Ray reports only how many those are, so assume that they are the GPUs with the most memory in use.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task, asked, hosts = ray.remote(num_cpus=0, max_retries=0)(survey_node), [], []
    for node in live_nodes(ray):
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        asked.append(task.options(scheduling_strategy=there).remote(node["Resources"]))
    for answer in ray.wait(asked, num_returns=len(asked), timeout=SURVEY_SECONDS)[0]:
        with contextlib.suppress(ray.exceptions.RayError):  # a worker placed on that node will report the problem
            hosts.append(ray.get(answer))
    taken = int(ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0))
    held = [(gpu.free - gpu.total, number, gpu) for number, host in enumerate(hosts) for gpu in host.gpus]
    for _, number, gpu in sorted(held)[: min(taken, len(held) - 1)]:
        hosts[number].gpus.remove(gpu)
    return hosts


def other_hosts(ray: Any) -> list[str]:
    addresses = {node["NodeManagerAddress"] for node in live_nodes(ray)} - {ray.util.get_node_ip_address()}
    return sorted(each for each in addresses if not _is_loopback(each))


def _is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


def check_room(ray: Any, places: list[Place]) -> None:
    """Raise ConfigError unless the cluster has enough free resources for these workers now."""
    check_fit([node["Resources"] for node in live_nodes(ray)], places)
    deadline = time.monotonic() + SETTLE_SECONDS
    while short := _shortfalls(ray.available_resources(), places, "free, since the rest is in use"):
        if time.monotonic() > deadline:
            raise ConfigError(f"the Ray cluster has no room: {short}")
        time.sleep(0.2)


def check_fit(nodes: list[dict[str, float]], places: list[Place]) -> None:
    """Raise ConfigError unless the workers would fit on these nodes when empty. First fit, largest worker first."""
    if short := _shortfalls(sum(map(collections.Counter, nodes), collections.Counter()), places, "in all"):
        raise ConfigError(f"the Ray cluster is too small: {short}")
    rooms = [dict(node) for node in nodes]
    for demand, index in sorted(places, key=lambda place: (-place[0].gpus, -len(place[0].resources))):
        wanted = demand.needs(index)
        fitting = (room for room in rooms if all(room.get(name, 0) + 1e-6 >= each for name, each in wanted.items()))
        if (room := next(fitting, None)) is None:
            most = {name: max(room.get(name, 0) for room in rooms) for name in wanted}
            raise ConfigError(
                f"the Ray cluster is too small: {demand.group}/{index} needs {format_resources(wanted)} on one node, "
                f"but no node has that once the other workers are placed. The most left is {format_resources(most)}"
            )
        room |= {name: room[name] - amount for name, amount in wanted.items()}


def _shortfalls(supply: dict[str, Any], places: list[Place], how: str) -> str:
    total = collections.defaultdict[str, float](float)
    for demand, index in places:
        for name, amount in demand.needs(index).items():
            total[name] += amount
    return "; ".join(
        f"{amount - has:g} {name} is missing: {describe(places, name)}, and the cluster has {has:g} {how}"
        for name, amount in total.items()
        if amount > (has := supply.get(name, 0)) + 1e-6
    )


def format_resources(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "no resources"
