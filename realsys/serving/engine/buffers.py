"""The engine's two large buffers, for the weights and the KV cache. Their memory is freed while the engine sleeps."""

import torch
from torch import Tensor

from realsys.models.cuda.virtual_memory import AddressRange


class Buffer:
    """A uint8 tensor, `data`, whose contents are lost at `offload`.

    With `fixed_address`, `reload` keeps its address.
    """

    data: Tensor

    def __init__(self, size: int, device: torch.device, fixed_address: bool) -> None:
        self._size, self._device = size, device
        self._addresses = AddressRange(size, device) if fixed_address else None
        self.reload()

    def offload(self) -> None:
        """Free the memory. No view of `data` may be used until `reload`.

        Without a fixed address, a view that is still alive also keeps the memory allocated.
        """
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
