"""A CUDA stream for weight transfers, so that neither they nor decoding or training wait for the other."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from realsys.models.cuda.driver import make_current

# One for each device: torch caches freed memory by stream, so each further stream would keep a copy of the model.
_streams: dict[torch.device, torch.cuda.Stream] = {}


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Run the block's GPU work after what is already queued, and wait at its end for that work alone.

    It sets the thread's device, since a new thread starts on device 0. For the CPU it does nothing.
    """
    if device.type != "cuda":
        yield
        return
    make_current(device)
    if device not in _streams:
        # torch hands out 32 streams of each priority in turn. One of default priority might be capturing a graph.
        _streams.setdefault(device, torch.cuda.Stream(device, priority=-1))
    _streams[device].wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(_streams[device]):
        try:
            yield
        finally:
            mark().synchronize()


def mark() -> torch.cuda.Event:
    """An event that fires once the work now queued on the current stream has run."""
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream())
    return event


def hand_over(tensors: Iterable[Tensor]) -> None:
    """Keep the side stream from reusing these tensors' memory while the default stream may still be reading it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.default_stream(tensor.device))
