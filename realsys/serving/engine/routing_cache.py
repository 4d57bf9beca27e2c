"""The experts that each cached token was routed to, for routing replay.

They are stored by KV block, like the token's keys and values. So whoever shares those, through the prefix cache or a
group's prompt, gets the routing that computed them.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from realsys.models.cuda.transfer import Download, upload
from realsys.models.routing import RoutingShape, as_rows, recording


class RoutingCache:
    """Stores nothing until `enable` is called, which is only for a model with experts."""

    def __init__(self, blocks: int, block_size: int, device: torch.device) -> None:
        self._tokens, self._block_size, self._device = blocks * block_size, block_size, device
        self._rows: Tensor | None = None

    def enable(self, shape: RoutingShape) -> None:
        self._rows = torch.empty(self._tokens, sum(shape.chosen), dtype=shape.dtype, device=self._device)

    @contextlib.contextmanager
    def recording(self, places: Callable[[], tuple[Tensor | list[int], Tensor | list[int]]]) -> Iterator[None]:
        """Around one pass. `places` returns each token's block, and its position in its sequence."""
        if self._rows is None:
            yield
            return
        with recording() as choices:
            yield
        self._rows.index_copy_(0, self._indices(*places()), as_rows(choices, self._rows.dtype))

    def copy(self, source: int, target: int) -> None:
        if self._rows is not None:
            blocks = self._rows.unflatten(0, (-1, self._block_size))
            blocks[target] = blocks[source]

    def read(self, table: list[int], positions: range) -> list[Download]:
        """A copy of these tokens' rows, for which the engine does not wait."""
        if self._rows is None or not positions:
            return []
        blocks = [table[position // self._block_size] for position in positions]
        return [Download(self._rows.index_select(0, self._indices(blocks, list(positions))))]

    def _indices(self, blocks: Tensor | list[int], positions: Tensor | list[int]) -> Tensor:
        firsts, offsets = (upload(each, self._device, torch.long) for each in (blocks, positions))
        return firsts * self._block_size + offsets % self._block_size
