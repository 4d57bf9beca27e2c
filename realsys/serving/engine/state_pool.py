"""The recurrent states of a hybrid's sequences, in one preallocated tensor, and a pass's use of them."""

import math

import torch
from torch import Tensor

from realsys.models import stateful
from realsys.models.recurrent import Convolution, Scan, StateKey, StateShapes
from realsys.serving.engine.buffers import Buffer

PADDING_STATE, PROBE_STATE = RESERVED = range(2)
_ALIGNMENT = 16  # numbers; kernels load whole vectors


class StatePool:
    """A state is the index of a row, which has all that one sequence carries through all layers, in float32.

    States are reference-counted. One that has several holders is only read, except for a prompt's during its prefill.
    A model without recurrent layers has a pool too, whose rows are empty.
    """

    def __init__(self, shapes: StateShapes, size: int, device: torch.device, fixed_address: bool = False) -> None:
        self.shapes, self.size, self.device = shapes, size, device
        self._widths = [-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in shapes.values()]
        self._ref_counts = [0] * (len(RESERVED) + size)
        self._free = list(reversed(range(len(RESERVED), len(self._ref_counts))))  # a stack, like the KV cache's
        self._buffer = Buffer(4 * len(self._ref_counts) * sum(self._widths), device, fixed_address and bool(shapes))
        self._view_buffer()

    def offload(self) -> None:
        """Free the memory. The states' contents are lost."""
        del self._data, self.layers
        self._buffer.offload()

    def reload(self) -> None:
        self._buffer.reload()
        self._view_buffer()

    def _view_buffer(self) -> None:
        self._data: Tensor = self._buffer.data
        self.layers: dict[StateKey, Tensor] = {}
        if self.shapes:
            self._data = self._data.view(torch.float32).view(len(self._ref_counts), -1)
            for (key, shape), part in zip(self.shapes.items(), self._data.split(self._widths, 1), strict=True):
                self.layers[key] = part[:, : math.prod(shape)].unflatten(1, shape)
        self.fill(PADDING_STATE, None)

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        """A state whose contents are undefined until `fill`."""
        self.share(state := self._free.pop())
        return state

    def share(self, state: int | None) -> None:
        if state is not None:
            self._ref_counts[state] += 1

    def release(self, state: int | None) -> None:
        if state is not None:
            self._ref_counts[state] -= 1
            if not self._ref_counts[state]:
                self._free.append(state)

    def fill(self, state: int, source: int | None) -> None:
        """Copy `source` to `state`. None is the state before a sequence's first token."""
        if self.shapes and source is None:
            self._data[state].zero_()
        elif self.shapes:
            self._data[state] = self._data[source]


class PooledRecurrence:
    """One pass: a token for each of the `decoding` states, and then `runs`."""

    def __init__(self, pool: StatePool, decoding: Tensor | None, runs: stateful.Runs | None) -> None:
        self._pool, self._decoding, self._runs = pool, decoding, runs

    def convolve(self, key: StateKey, convolution: Convolution) -> Tensor:
        return self._apply(convolution, self._pool.layers[key])

    def scan(self, key: StateKey, scan: Scan) -> Tensor:
        return self._apply(scan, self._pool.layers[key])

    def _apply(self, operation: stateful.Operation, states: Tensor) -> Tensor:
        if self._runs is None:
            assert self._decoding is not None
            return stateful.step(operation, states, self._decoding)
        out = self._runs(operation, states)
        if self._decoding is not None:
            rows = slice(len(self._decoding))
            out[rows] = stateful.step(stateful.select(operation, rows), states, self._decoding)
        return out
