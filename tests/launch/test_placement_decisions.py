"""Assigning groups to ranks, the weights' broadcast tree, assigning GPUs, and whether workers fit a cluster."""

import collections
import math
import random

import pytest

from realsys.config import RunConfig
from realsys.config.devices import plan_devices
from realsys.dispatch.broadcast_tree import FAN_OUT, BroadcastTree
from realsys.errors import ConfigError
from realsys.launch.placement import Demand
from realsys.launch.ray_cluster import check_fit


def test_the_broadcast_tree_is_shallow_and_a_retry_keeps_its_route():
    tree, servers = BroadcastTree(), random.Random(0).sample(range(1000), 1000)
    routes = {server: tree.route(server) for server in servers}
    assert max(collections.Counter(tuple(route) for route in routes.values()).values()) == FAN_OUT
    assert max(map(len, routes.values())) < math.log(1000, FAN_OUT)
    for server, route in routes.items():
        assert tree.route(server) == route and (not route or routes[route[0]] == route[1:])


def plan(gpus, ranks=1, servers=1, width=1, **settings):
    workers = {"model_worker": ranks, "generation_server": servers}
    settings = {"model": "m", "data": {"train": "t"}, "reward": "r:r", "workers": workers} | settings
    found = plan_devices(RunConfig.model_validate({"server": {"tensor_parallel": width}} | settings), gpus)
    return found.gpus["model_worker"], found.gpus["generation_server"], found.colocated_servers, found.unused


def test_trainer_and_servers_are_colocated_only_when_needed_or_requested():
    assert plan(0) == (0, 0, 0, 0)
    assert plan(1) == plan(1, launcher="ray") == (1, 1, 1, 0)
    assert plan(1, servers=3) == (1, 0.3333, 3, 0)
    assert plan(8, ranks=2, servers=2, width=2) == (1, 2, 0, 2)
    assert plan(8, ranks=3, servers=4, width=2, colocate=True) == (1, 2, 2, 0)
    assert plan(2, ranks=2, servers=2) == (1, 1, 2, 0)
    assert plan(2, ranks=2, servers=2, launcher="ray") == plan(1, colocate=False) == (1, 1, 0, 0)
    assert plan(2, server={"backend": "vllm", "urls": "127.0.0.1:1"}) == (1, 0, 0, 1)
    assert plan(2, workers={"generation_server": {"env": {"CUDA_VISIBLE_DEVICES": 0}}}) == (1, 0, 0, 0)
    with pytest.raises(ConfigError, match="one of their own"):
        plan(1, ranks=2, servers=2)


def test_a_cluster_that_is_too_small_says_what_is_missing():
    def places(*demands):
        return [(demand, index) for demand in demands for index in range(demand.workers)]

    nodes, servers = [{"GPU": 3, "CPU": 8}, {"GPU": 3, "CPU": 8}], Demand("server", 2, {"GPU": 2})
    check_fit(nodes, places(Demand("rank", 2, {"GPU": 1}), servers))
    check_fit(nodes, places(servers, Demand("rank", 6, {"GPU": 1}, colocated_with=servers)))
    with pytest.raises(
        ConfigError, match="1 GPU is missing: 2 server workers need 2 GPU each and 3 rank workers need 1 GPU"
    ):
        check_fit(nodes, places(servers, Demand("rank", 3, {"GPU": 1})))
    with pytest.raises(ConfigError, match=r"server/2 needs 2 GPU on one node.* most left is 1 GPU"):
        check_fit(nodes, places(servers._replace(workers=3)))
