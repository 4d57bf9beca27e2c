"""The engine's two large buffers, for the weights and the KV cache, whose memory it gives up while it sleeps."""

import torch
from torch import Tensor

from realsys.models.cuda.virtual_memory import AddressRange


class Buffer:
    """`data` is its bytes. They are lost at `offload`, and with `fixed_address` they come back at the same address."""

    data: Tensor

    def __init__(self, size: int, device: torch.device, fixed_address: bool) -> None:
        self._size, self._device = size, device
        self._addresses = AddressRange(size, device) if fixed_address else None
        self.reload()

    def offload(self) -> None:
        """No view of `data` may be used until `reload`. Without a fixed address, a view also keeps the memory."""
        if self._addresses:
            self._addresses.unmap()
        else:
            del self.data

    def reload(self) -> None:
        if not self._addresses:
            self.data = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            return
        torch.cuda.empty_cache()  # the driver can't use what torch's allocator is keeping
        self._addresses.map()
        if not hasattr(self, "data"):
            self.data = self._addresses.tensor(self._size)
