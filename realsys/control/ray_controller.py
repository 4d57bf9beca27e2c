"""A controller whose workers' processes are placed and started by Ray."""

import contextlib
import os
from typing import Any

from realsys.control.controller import Controller
from realsys.control.directory import STORE_VARIABLE
from realsys.control.security import SECRET_VARIABLE
from realsys.errors import ConfigError
from realsys.launch import ray_cluster
from realsys.launch.placement import Placer


class RayController(Controller):
    """A controller that runs its workers on Ray.

    `address` is the cluster's. It defaults to RAY_ADDRESS, then to the cluster that this machine is part of; if there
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
        self._shares_store = bool(options.get("name_store") or os.environ.get(STORE_VARIABLE))
        super().__init__(experiment_name, trial_name, **options)

    def _make_placer(self, interface: str | None, cleanup: contextlib.ExitStack) -> tuple[Placer, str | None]:
        ray = cleanup.enter_context(ray_cluster.connected(self._ray_address, self._launcher))
        from realsys.launch.ray_placer import RayPlacer

        if interface is None and (others := ray_cluster.other_hosts(ray)):
            raise ConfigError(
                f"the Ray cluster has other hosts, such as {others[0]}, and realsys listens only on loopback unless it "
                "is told otherwise. Set network.interface=auto (for a controller: interface='auto') to use each "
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
