"""The simulated card: which storages are on it, how much memory they take, and what the host has asked of it."""

import collections
import contextlib
import sys
import threading
import types
import weakref

import torch

CUDA = torch.device("cuda", 0)

current = types.SimpleNamespace(card=None)


class _ThreadState(threading.local):
    bypass = False  # ops run as plain CPU ops
    place = None  # "cuda" or "cpu", while a call with an explicit `device` runs
    on_card = False  # whether the torch function that is running was given a device tensor
    capture = None  # the graph that is being captured


thread = _ThreadState()


@contextlib.contextmanager
def thread_state(**values):
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


@contextlib.contextmanager
def plain_cpu():
    """For the simulator's own work, to which device tensors are the CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), thread_state(bypass=True):
        yield


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items if not isinstance(item, int | float) for tensor in tensors_in(item)]
    return []


def map_leaves(function, value):
    """Over an operator's arguments or results. torch's `tree_map` would take most of a simulation's time."""
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    return function(value)


def storage_of(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor is where its shard is
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers makes some masks under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def on_card(tensor):
    return hasattr(storage_of(tensor), "allocation")


def is_pinned(tensor):
    return hasattr(storage_of(tensor), "pinned")


class Allocation:
    """The device memory behind one storage. `mapped` is False while the driver has taken it away."""

    def __init__(self, mapped=lambda: True, owner=None):
        self.mapped, self._owner, self._size = mapped, owner, 0

    def resize(self, size):
        self._owner.give_back(self._size)
        self._size = 0
        self._owner.take(size := -(-size // 512) * 512)  # torch's allocator rounds up to this
        self._size = size


class Card:
    def __init__(self, memory, numbers, interpret):
        self.memory, self.numbers, self.interpret = memory, numbers, interpret
        self.used = self.peak = 0  # bytes
        self.launches = collections.Counter()  # kernels, copies and graphs that the host has queued, by name
        self.blocking = collections.Counter()  # calls at which the host waits for the device, by file and line
        self.copied = collections.Counter()  # bytes, under "to device" and "to host"
        self.forbid_blocking = False  # torch.cuda.set_sync_debug_mode("error")
        self._downloads = []  # copies to the host that are queued: each one's target, and the values that will arrive
        self._lock = threading.RLock()

    def reset_counts(self):
        self.peak = self.used
        for counter in (self.launches, self.blocking, self.copied):
            counter.clear()

    def take(self, size):
        with self._lock:
            if self.used + size > self.memory:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory (simulated): {size:,} bytes asked for, {self.memory - self.used:,} free"
                )
            self.used += size
            self.peak = max(self.peak, self.used)

    def give_back(self, size):
        with self._lock:
            self.used -= size

    def adopt(self, value):
        """Put the new tensors in `value` on the card."""
        for storage in map(storage_of, tensors_in(value)):
            if not hasattr(storage, "allocation"):
                owner = thread.capture.pool_of_memory if thread.capture else self
                (allocation := Allocation(owner=owner)).resize(storage.nbytes())
                storage.allocation = allocation
                weakref.finalize(storage, allocation.resize, 0).atexit = False
        return value

    def block(self, what, explicit=False):
        """The host waits for the device. As on a real card, the debug mode lets an `explicit` wait for an event by."""
        if thread.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
        if self.forbid_blocking and not explicit:
            raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
        self.blocking[f"{_caller()} {what}"] += 1
        if not explicit:
            self.finish_downloads(self.queued_downloads())

    def queue_download(self, target, source):
        """Until someone waits, the target holds garbage."""
        with plain_cpu(), torch.inference_mode(target.is_inference()), self._lock:
            self._downloads.append((target, source.detach().clone()))
            target.detach().fill_(torch.nan if target.is_floating_point() else 113)

    def queued_downloads(self):
        return list(self._downloads)

    def finish_downloads(self, downloads):
        done = set(map(id, downloads))
        with plain_cpu(), self._lock:
            for target, values in (each for each in self._downloads if id(each) in done):
                with torch.inference_mode(target.is_inference()):
                    target.detach().copy_(values)
            self._downloads = [each for each in self._downloads if id(each) not in done]


def _caller():
    frame = sys._getframe(1)
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("/simulated_cuda/", "/torch/")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
