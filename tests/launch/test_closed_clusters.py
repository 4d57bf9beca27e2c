"""Ray and NCCL are not left open to other users or hosts, as their defaults would leave them."""

import sys
import types

import pytest

from realsys.config import Job
from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.launch import ray_cluster
from realsys.runs.worker_groups import worker_groups
from support.tiny import write_task


def test_a_ray_without_token_auth_starts_only_if_the_user_accepts_it(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "ray", types.SimpleNamespace(__version__="2.44.1", is_initialized=lambda: False))
    with pytest.raises(ConfigError, match="any user of this machine"), ray_cluster.connected("local", None):
        pass
    ray_cluster._check_token_auth("2.100.0")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    ray_cluster._check_token_auth("2.44.1")


def test_a_servers_ranks_rendezvous_on_loopback_unless_the_user_overrides_it(tmp_path, monkeypatch):
    def interface():
        run = load_config(write_task(tmp_path, "model", server={"tensor_parallel": 2}))
        groups = worker_groups(Job(run=run, model_folder="", weights_folder="", digests={}))
        return {group.name: group.env["NCCL_SOCKET_IFNAME"] for group in groups if "NCCL_SOCKET_IFNAME" in group.env}

    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert interface() == {"generation_server": "lo"}
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    assert interface() == {"generation_server": "ib0"}
