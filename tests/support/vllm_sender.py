"""What vLLM's trainer side puts on the wire. With VLLM_SOURCE, the folder of its package, its own code does that."""

import ast
import functools
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch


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
