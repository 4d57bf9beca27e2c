"""`torch.cuda` for the simulated card, and the modes that each thread needs."""

import contextlib
import threading
import types
from unittest import mock

import torch
from torch.utils import checkpoint

from support.simulated_cuda.card import CUDA, current, thread
from support.simulated_cuda.functions import Functions
from support.simulated_cuda.graphs import CUDAGraph, Pool
from support.simulated_cuda.operators import Operators


class Event:
    def __init__(self, **options):
        self._downloads = []

    def record(self, stream=None):
        self._downloads = current.card.queued_downloads()

    def synchronize(self):
        current.card.block("wait for an event", explicit=True)
        current.card.finish_downloads(self._downloads)

    def wait(self, stream=None):
        """Work runs as it is queued, so there is nothing to wait for."""


class Stream:
    device, cuda_stream = CUDA, 0

    def __init__(self, device=None, priority=0):
        """All streams are one queue."""

    def synchronize(self):
        current.card.block("synchronize")

    def record_event(self):
        (event := Event()).record()
        return event

    def query(self):
        return True

    def wait_stream(self, other):
        """Work runs as it is queued, so there is nothing to wait for."""

    wait_event = wait_stream


_DEFAULT_STREAM, _streams = Stream(), threading.local()


def _current_stream(device=None):
    return getattr(_streams, "current", _DEFAULT_STREAM)


@contextlib.contextmanager
def _on_stream(stream):
    before, _streams.current = _current_stream(), stream
    try:
        yield
    finally:
        _streams.current = before


@contextlib.contextmanager
def modes():
    with Functions(), Operators():
        yield


def _properties(device=None):
    sizes = {"total_memory": current.card.memory, "multi_processor_count": 132, "shared_memory_per_block_optin": 232448}
    sizes |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    return types.SimpleNamespace(name="simulated GPU", major=9, minor=0, uuid="simulated-0", **sizes)


def _nothing(*args, **options):
    return None


_CUDA_MODULE = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "set_device": _nothing,
    "empty_cache": _nothing,
    "device": contextlib.nullcontext,
    "is_bf16_supported": lambda including_emulation=True: True,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "get_device_capability": lambda device=None: (9, 0),
    "mem_get_info": lambda device=None: (current.card.memory - current.card.used, current.card.memory),
    "memory_allocated": lambda device=None: current.card.used,
    "memory_reserved": lambda device=None: current.card.used,
    "max_memory_allocated": lambda device=None: current.card.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(current.card, "peak", current.card.used),
    "synchronize": lambda device=None: current.card.block("synchronize"),
    "set_sync_debug_mode": lambda mode: setattr(current.card, "forbid_blocking", mode in ("error", 2)),
    "get_sync_debug_mode": lambda: 2 * current.card.forbid_blocking,
    "Event": Event,
    "Stream": Stream,
    "stream": _on_stream,
    "current_stream": _current_stream,
    "default_stream": lambda device=None: _DEFAULT_STREAM,
    "CUDAGraph": CUDAGraph,
    "graph_pool_handle": Pool,
    "is_current_stream_capturing": lambda: thread.capture is not None,
}


@contextlib.contextmanager
def patched():
    run_thread, run_backward = threading.Thread._bootstrap_inner, torch.autograd._engine_run_backward
    group_tensors, resize_storage = torch._C._group_tensors_by_device_and_dtype, torch.UntypedStorage.resize_
    init_process_group = torch.distributed.init_process_group

    def group_by_simulated_device(*args):  # the optimisers move their scalars to a group's device
        groups = group_tensors(*args).items()
        return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in groups}

    def metered_resize(storage, size):  # FSDP frees and reallocates its unsharded parameters in this way
        if hasattr(storage, "allocation"):
            storage.allocation.resize(size)
        return resize_storage(storage, size)

    def init_over_gloo(backend, **options):  # gloo stands in for NCCL
        return init_process_group("gloo" if backend == "nccl" else backend, **options)

    def thread_with_modes(self):
        with modes():
            run_thread(self)

    def backward_with_modes(*args, **options):
        with Functions():  # torch turns a function mode off inside the function that it handles
            return run_backward(*args, **options)

    with (
        mock.patch.multiple(torch.cuda, **_CUDA_MODULE),
        mock.patch.object(torch.distributed, "init_process_group", init_over_gloo),
        mock.patch.object(torch.Tensor, "record_stream", _nothing),
        mock.patch.object(torch.UntypedStorage, "resize_", metered_resize),
        mock.patch.object(threading.Thread, "_bootstrap_inner", thread_with_modes),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward_with_modes),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", group_by_simulated_device),
        # Checkpointing compares devices in a hook, which runs with the function mode off in one of its two passes.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype)),
    ):
        yield
