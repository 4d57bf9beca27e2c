"""Copies between the host and a device that don't make the host wait for the device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list, array or tensor on `device`. On a GPU the copy is only queued, and `values` may change at once."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    # torch's host allocator does not reuse a pinned block until the copy that reads it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """A copy to the host, queued behind the work that computes the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._host, self._done = tensor, None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._done = torch.cuda.Event()
            self._done.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> Tensor:
        """Waits for this copy alone, not for work that was queued after it."""
        if self._done:
            self._done.synchronize()
        return self._host
