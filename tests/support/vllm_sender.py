"""What vLLM's trainer side puts on the wire. With VLLM_SOURCE, the folder of its package, its own code does that."""

import ast
import functools
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from realsys.weights.transports.process_group import host_store
from realsys.weights.transports.vllm_group import VllmGroup
from support.serving import beside

LIMIT = 1000  # bytes in a packed buffer


def described(tensors):
    dtypes = [str(each.dtype).removeprefix("torch.") for each in tensors.values()]
    return {"names": list(tensors), "dtype_names": dtypes, "shapes": [list(each.shape) for each in tensors.values()]}


class VllmSender:
    def __init__(self, served, release=None, **info):
        self.served, self.release, store = served, release, host_store("127.0.0.1", 0, 2, 60)
        info = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1, "world_size": 2} | info
        if release:
            info |= {"packed": True, "packed_buffer_size_bytes": LIMIT}
        self.joined = beside(served.call, "/init_weight_transfer_engine", {"init_info": info})
        self.group = VllmGroup(store, 0, 2, 60, torch.device("cpu"))
        self.joined.exception()

    def send(self, tensors, info=None, post=None, most=None):
        """Returns a future of the reply."""
        body = {"update_info": described(tensors) if info is None else info}
        reply = beside(post or self.served.call, "/update_weights", body)
        buffers = packed(tensors.values(), self.release, LIMIT) if self.release else list(tensors.values())
        for buffer in buffers[:most]:
            self.group.broadcast(buffer, 0)
        return reply

    def update(self, tensors, info=None, **finish):
        self.served.call("/start_weight_update", {"is_checkpoint_format": True})
        self.send(tensors, info).result()
        self.served.call("/finish_weight_update", finish)


def packed(tensors, release, limit):
    """The buffers that this release of vLLM sends. Padding has any value."""
    if (own := _own_packing()) and (release >= (0, 35)) == hasattr(own, "ALIGN"):
        buffers = []
        group = types.SimpleNamespace(device=torch.device("cpu"), broadcast=lambda x, src: buffers.append(x.clone()))
        with mock.patch.object(torch.Tensor, "record_stream"):
            own.packed_nccl_broadcast_producer(enumerate(tensors), group, 0, lambda pair: pair[1].detach(), limit)
        return buffers
    data = [each.detach().contiguous().view(-1).view(torch.uint8) for each in tensors]
    if release < (0, 35):
        groups = [[]]
        for each in data:
            groups[-1].append(each)
            groups += [[]] if sum(map(len, groups[-1])) > limit else []
        return [torch.cat(group) for group in groups if group]
    stream = torch.cat([torch.cat([each, each.new_zeros(-len(each) % 16)]) for each in data])
    is_data = torch.cat([torch.arange(len(each) + -len(each) % 16) < len(each) for each in data])
    parts = zip(stream.split(limit // 16 * 16), is_data.split(limit // 16 * 16), strict=True)
    return [part[: marks.nonzero().max() + 1] for part, marks in parts]


@functools.cache
def _own_packing():
    """vLLM's packed_tensor.py, without its imports of vLLM, and with CUDA's streams and events mocked."""
    if not (source := os.environ.get("VLLM_SOURCE")):
        return None
    tree = ast.parse(Path(source, "distributed/weight_transfer/packed_tensor.py").read_text())
    tree.body = [node for node in tree.body if not getattr(node, "module", "").startswith("vllm")]
    module = sys.modules["vllm_packed_tensor"] = types.ModuleType("vllm_packed_tensor")
    exec(compile(tree, source, "exec"), vars(module))
    module.round_up, module.round_down = (lambda x, to: -(-x // to) * to), (lambda x, to: x // to * to)
    module.torch = types.SimpleNamespace(
        **vars(torch) | {x: mock.MagicMock() for x in ("cuda", "accelerator", "Event")}
    )
    return module
