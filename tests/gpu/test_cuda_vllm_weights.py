"""vLLM's weight routes over NCCL, on the simulated device. The sender meets the server as TRL does, at a store."""

import base64
import ctypes
import pickle
import socket

import pytest
import torch
import torch.distributed as dist

from realsys.models.cuda import nccl
from realsys.weights.transports import vllm_group
from support.serving import Served, beside
from support.simulated_cuda import CUDA, simulate
from support.simulated_cuda.nccl import simulated_nccl
from support.tiny import make_model
from support.vllm_sender import LIMIT, described, packed


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclSender:
    def __init__(self, served, at_store):
        self.served, unique_id = served, nccl.unique_id()
        info = {"rank_offset": 1, "world_size": 2, "packed": True, "packed_buffer_size_bytes": 20 * LIMIT}
        if at_store:
            listener = socket.create_server(("127.0.0.1", 0))
            info |= {"master_address": "127.0.0.1", "master_port": listener.getsockname()[1]}
        else:
            info["nccl_unique_id_b64"] = base64.b64encode(unique_id).decode()
        joined = beside(served.call, "/init_weight_transfer_engine", {"init_info": info})
        if at_store:  # its constructor waits for the server
            options = {"use_libuv": False, "master_listen_fd": listener.detach()}
            self.store = dist.TCPStore("127.0.0.1", info["master_port"], 2, True, **options)
            self.store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(unique_id)))
        self.communicator = nccl.Communicator(CUDA)
        self.communicator.join(unique_id, 0, 2, 60)
        self.communicator.warm_up(60)
        joined.result()

    def send(self, tensors, post, most=None):
        self.served.call("/start_weight_update", {})
        reply = beside(post, "/update_weights", {"update_info": described(tensors)})
        for buffer in packed(tensors.values(), (0, 35), 20 * LIMIT)[:most]:
            self.communicator.broadcast(buffer.to(CUDA), 0, 60)
        return reply


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL needs a GPU for each rank")
def test_a_lost_sender_s_communicator_is_aborted_and_the_next_update_serves(monkeypatch):
    old, new = make_model(), make_model(seed=1)
    tensors = dict(new.named_parameters())
    monkeypatch.setattr(vllm_group, "_PING_SECONDS", 0.05)
    monkeypatch.setattr(pickle, "loads", None)
    options = {"engine": {"device": CUDA, "max_running": 2}, "trainer_vllm": (0, 35)}
    with simulate(), simulated_nccl() as library, Served(make_model(), **options) as served:
        dying = NcclSender(served, at_store=True)
        reply = dying.send(tensors, served.refusal, most=2)
        del dying.store  # NCCL itself notices nothing
        assert "cancelled" in reply.result(60)[1] and served.serves(old)
        assert [rank for _, rank, _ in library.ranks.values()] == [0]

        frozen = NcclSender(served, at_store=False).send(tensors, served.refusal, most=1)
        NcclSender(served, at_store=False).send(tensors, served.call).result(60)
        served.call("/finish_weight_update", {})
        assert frozen.result(60)[0] == 400 and served.serves(new) and served.engine.version == 1
