"""CUDA graphs: a function's kernels are recorded once for each shape, and then launched by one call."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from realsys.models.cuda.transfer import upload


def bucket(rows: int, smallest: int = 8) -> int:
    """The next size for which a graph is kept. There are four sizes to each doubling, so at most a fifth is padding."""
    step = max(smallest, 1 << max(0, rows.bit_length() - 3))
    return -(-rows // step) * step


class Graphs:
    """Runs functions, as graphs if it is `enabled`. All its graphs share one memory pool.

    A function returns nothing: it writes to buffers that outlive the graph, so graphs can be replayed in any order.
    Every tensor that it uses, other than its arguments, must keep its address until `clear`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.enabled = device, False
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._pool: Any = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, name: Hashable, function: Callable[..., None], *inputs: Tensor | np.ndarray) -> None:
        """`name` and the inputs' shapes must decide which kernels `function` launches. With None, it runs eagerly."""
        if not self.enabled or name is None:
            function(*(upload(each, self.device) for each in inputs))
            return
        key = name, *(each.shape for each in inputs)
        if key not in self._graphs:
            buffers = [upload(each, self.device).clone() for each in inputs]
            self._graphs[key] = self._run_and_capture(function, buffers), buffers
            return
        graph, buffers = self._graphs[key]
        for buffer, each in zip(buffers, inputs, strict=True):
            buffer.copy_(each if isinstance(each, Tensor) else torch.from_numpy(each).pin_memory(), non_blocking=True)
        graph.replay()

    def clear(self) -> None:
        self._graphs.clear()
        self._pool = None

    def _run_and_capture(self, function: Callable[..., None], buffers: list[Tensor]) -> torch.cuda.CUDAGraph:
        """Capturing executes nothing, so run `function` first. That run also does any lazy initialisation."""
        assert self._stream
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            function(*buffers)
            main.wait_stream(self._stream)
            # Thread-local, because another thread may be receiving weights meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function(*buffers)
            finally:
                graph.capture_end()
        return graph
