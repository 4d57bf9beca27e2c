"""CUDA graphs: operators are recorded with the addresses of their tensors, and replayed without the code that ran them.

As on a real card, a capture computes nothing, and a graph keeps none of its inputs alive.
"""

import collections
import itertools
import weakref
from typing import NamedTuple

import torch

from support.simulated_cuda.card import current, map_leaves, on_card, plain_cpu, storage_of, tensors_in, thread
from support.simulated_cuda.operators import compute, skipped, without_numbers


class Pool:
    """The memory of the graphs that share it. What a capture frees stays reserved, for the next capture to use."""

    def __init__(self):
        self._card, self._live, self._reserved = current.card, 0, [0]
        weakref.finalize(self, lambda card, reserved: card.give_back(reserved[0]), self._card, self._reserved)

    def take(self, size):
        self._card.take(more := max(0, self._live + size - self._reserved[0]))
        self._reserved[0] += more
        self._live += size

    def give_back(self, size):
        self._live -= size


class _Address(NamedTuple):
    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class CUDAGraph:
    _numbers = itertools.count()

    def __init__(self):
        self._tape = []
        self._storages = {}  # weak references, by number
        self._last_use = {}  # by a storage's number, its last place on the tape
        self._inputs = set()  # the numbers of the storages that were there before the capture

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert not thread.capture and not self._tape
        if torch.cuda.current_stream() is torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.pool_of_memory, thread.capture = pool or Pool(), self

    def capture_end(self):
        thread.capture, self._used_last_by = None, collections.defaultdict(list)
        for number, place in self._last_use.items():
            self._used_last_by[place].append(number)

    def record(self, op, args, kwargs):
        given = map_leaves(self._address, (args, kwargs))
        if op._schema.is_mutable:
            self._tape.append((op, given, []))
            return skipped(op, args, kwargs)
        results = current.card.adopt(without_numbers(op, args, kwargs))
        self._tape.append((op, given, [self._address(each, made_here=True) for each in tensors_in(results)]))
        return results

    def replay(self):
        card = current.card
        card.launches["graph"] += 1
        for storage in (self._storages[number]() for number in self._inputs):
            if storage is None or not storage.allocation.mapped():
                raise RuntimeError("CUDA error: a graph was replayed after memory that it uses had been freed")
        if not card.numbers:
            return
        with plain_cpu(), torch.inference_mode():
            memory = {number: storage for number, ref in self._storages.items() if (storage := ref()) is not None}

            def tensor_at(value):
                if not isinstance(value, _Address):
                    return value
                return torch.empty(0, dtype=value.dtype).set_(memory[value.storage], *value[2:])

            for place, (op, given, made) in enumerate(self._tape):
                args, kwargs = map_leaves(tensor_at, given)
                for address, result in zip(made, tensors_in(compute(op, args, kwargs)), strict=False):
                    if address.storage not in memory:
                        if (result.storage_offset(), result.shape, result.stride()) == address[2:]:
                            memory[address.storage] = result.untyped_storage()
                            continue
                        room = torch.empty_strided(address.shape, address.strides, dtype=address.dtype)
                        memory[address.storage] = room.untyped_storage()
                    tensor_at(address).copy_(result)
                for number in self._used_last_by[place]:
                    memory.pop(number, None)

    def _address(self, value, made_here=False):
        if not torch.is_tensor(value):
            return value
        if not on_card(value):  # a CPU scalar is frozen into the kernel's arguments
            return value.clone()
        storage = storage_of(value)
        number = vars(storage).setdefault("number", next(self._numbers))
        self._last_use[number] = len(self._tape)
        if number not in self._storages:
            self._storages[number] = weakref.ref(storage)
            if not made_here:
                self._inputs.add(number)
        return _Address(number, value.dtype, value.storage_offset(), tuple(value.shape), value.stride())
