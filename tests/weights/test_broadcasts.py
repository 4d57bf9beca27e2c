"""The NCCL branches of updates for vLLM and SGLang, on the simulated device. tests/e2e has whole runs over gloo."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from realsys.clients.vllm import VLLMServer
from realsys.config import Job
from realsys.config.file import load_config
from realsys.control.security import Secret
from realsys.distributed import SINGLE_PROCESS
from realsys.errors import RealsysError
from realsys.models.cuda import nccl
from realsys.models.loading import load_model
from realsys.protocol import VersionReplaced
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends import external
from realsys.serving.backends.broadcasts import BroadcastReceiver
from realsys.weights import buckets
from realsys.weights.shards import LocalShard
from realsys.weights.sync import BackgroundPublisher, Receiver
from realsys.weights.transports import server_group
from realsys.weights.transports.broadcast import BroadcastSender
from realsys.weights.transports.file import published
from realsys.weights.transports.process_group import reach_store
from realsys.weights.transports.vllm_group import VllmGroup
from realsys.weights.version import version_of
from support.control import until
from support.external_backend import PROBE
from support.serving import Served
from support.simulated_cuda import CUDA, simulate
from support.simulated_cuda.nccl import simulated_nccl
from support.tiny import make_model, plain_logprobs, write_task


@pytest.fixture
def library():
    with simulate(), simulated_nccl() as library:
        yield library


class Cluster(contextlib.ExitStack):
    """One trainer rank, whose `send` stands for the gap between two passes, and a worker for each of `servers`."""

    def __init__(self, folder, model_folder, count):
        super().__init__()
        self.model = load_model(model_folder, torch.float32, CUDA)
        self.servers = [self.enter_context(Served(make_model(seed=9).to(CUDA))) for _ in range(count)]
        server = {"backend": "vllm", "urls": [each.url for each in self.servers], "updates": "broadcast"}
        run = load_config(write_task(folder, model_folder, server=server), [])
        job = Job(run=run, model_folder=model_folder, weights_folder=str(folder), digests={})
        secret = Secret.for_new_run(str(folder))
        self._shard = LocalShard(dict(self.model.named_parameters()))
        self.sender = BroadcastSender(job, self.model, self._shard, SINGLE_PROCESS, "127.0.0.1", lambda: None)
        self._publisher = BackgroundPublisher(str(folder), secret, "127.0.0.1", True, self.sender.commands)
        self.callback(self._publisher.close)
        self.callback(self.sender.close)
        self.backends = []
        for index in range(count):
            http, broadcasts = HttpServer(bind("127.0.0.1", 0, None), None), BroadcastReceiver(job, index, secret, "")
            self.callback(broadcasts.close)
            receive = self.enter_context(contextlib.closing(Receiver(secret, "127.0.0.1"))).receive
            self.backends.append(external.ExternalBackend(job, index, http, lambda: None, receive, self, broadcasts))

    @torch.no_grad()
    def publish(self, number):
        """The weights then change, as at the next step, so a server can get the version only from the rank's copy."""
        self.model.load_state_dict((model := make_model(seed=number)).state_dict())
        self._publisher.publish((0, number), self._shard)
        version = version_of((0, number), [self._publisher._started((0, number)).result()])
        self.model.load_state_dict(make_model(seed=99).state_dict())
        return version | {"probe_ids": PROBE, "probe_logprobs": plain_logprobs(model, PROBE[:1], PROBE[1:]).tolist()}

    def send(self):
        """Returns the servers that had asked."""
        rollback, number, uniform, servers = until(self.sender.requests.take)
        self.sender.send((rollback, number), uniform, servers, self._publisher.reading)
        return servers

    def update(self, number):
        version = self.publish(number)
        loads = [backend.load(version) for backend in self.backends]
        while until(lambda: self.sender.requests._due or all(load.done() for load in loads)) is not True:
            self.send()
        assert max(load.result() for load in loads) < 1e-4
        return version


def test_vllm_is_broadcast_to_and_a_lost_peer_costs_only_its_own_group(library, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)
    monkeypatch.setattr(external, "load_model", None)  # no worker holds the model
    with Cluster(tmp_path, tiny_model, 2) as cluster:
        (first, second), old = cluster.backends, cluster.update(1)
        assert all(server.serves(make_model(seed=1)) for server in cluster.servers) and not published(tmp_path)
        version, refused = cluster.publish(2), first.load(old)
        cluster.send()
        assert isinstance(refused.exception(), VersionReplaced) and first.info()["version"] == 1

        # The second server freezes before its third bucket.
        broadcast, thaw, groups = VllmGroup.broadcast, threading.Event(), []
        frozen = cluster.sender._groups[1].invitation["unique_id"]

        def freezing(group, *args):
            groups.append(library.ranks[group._nccl._handle.value][0])
            if groups[-1] == frozen and groups.count(frozen) == 3:
                thaw.wait()
                raise RuntimeError("thawed")
            return broadcast(group, *args)

        monkeypatch.setattr(VllmGroup, "broadcast", freezing)
        monkeypatch.setattr(server_group, "_seconds_for", lambda size: 2)
        cluster.callback(thaw.set)
        loads = [backend.load(version) for backend in cluster.backends]
        until(lambda: len(cluster.sender.requests._waiting.get(((0, 2), False), ())) == 2)
        assert sorted(cluster.send()) == [0, 1]
        assert loads[0].result(60) < 1e-4 and cluster.servers[0].serves(make_model(seed=2))
        with pytest.raises(RealsysError, match="failed at version 2: its group with the trainer has ended"):
            until(second.poll)
        assert second.info()["version"] is None and not loads[1].done()
        until(lambda: (frozen, 0, 2) not in library.ranks.values())


@pytest.mark.parametrize(
    "fault", ["404", *(pytest.param(each, marks=pytest.mark.slow) for each in ("old weights", "other checksums"))]
)
def test_a_server_that_fails_the_trial_is_sent_folders(library, tmp_path, tiny_model, monkeypatch, capsys, fault):
    async def refuse(server, *args):
        await server.call("/a_release_without_weight_transfer", {})

    async def checksums(server):
        return {"head": str(server.version)}

    with Cluster(tmp_path, tiny_model, 1) as cluster:
        if fault == "404":
            monkeypatch.setattr(VLLMServer, "join_group", refuse)
        elif fault == "old weights":
            monkeypatch.setattr(cluster.sender._buckets, "_uniform", {})
        else:
            monkeypatch.setattr(VLLMServer, "checksums", checksums)
            cluster.backends[0]._broadcasts._starts_from_model = True
        cluster.update(0)
        assert cluster.servers[0].serves(make_model(seed=0))
        assert fault in cluster.sender.commands["open_group"]("its replacement", (0, 0), 0, 1)
    assert capsys.readouterr().out.count("vllm is sent folders, and not broadcasts") == 1


def test_sglang_s_ranks_find_nccl_s_id_where_torch_looks_for_it(library):
    group, data = server_group.ServerGroup("sglang", 3, CUDA, "127.0.0.1"), torch.arange(9, device=CUDA)
    host, port, name = group.invitation["store"]

    def rank(number):
        communicator = nccl.Communicator(CUDA)
        communicator.join(reach_store(host, port, 3, 60).get(f"{name}/{name}//cuda//0"), number, 3, 60)
        communicator.broadcast(received := torch.zeros_like(data), 0, 60)
        return received.tolist()

    sending = group.send(data)  # SGLang may join only now
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(rank, (1, 2))) == [list(range(9))] * 2
    sending.result()
    group.close("done")
