"""What differs between attention layers: the sizes of their heads, and what they do to their scores."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class AttentionOptions(NamedTuple):
    """What a layer asks of one call of attention."""

    scale: float | None = None  # by default, the key size to the power of -0.5
    window: int | None = None  # how many keys a query sees, its own included
    softcap: float | None = None  # a score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [query heads]: one more score in each softmax, whose value is zero

    def scale_for(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else float(self.scale)


class AttentionShape(NamedTuple):
    """What the KV cache and its kernels must know of a layer before it runs."""

    query_heads: int
    kv_heads: int
    key_size: int
    value_size: int
    latent: bool = False  # whether a value is just the first `value_size` numbers of its key
    capped: bool = False
    has_sinks: bool = False

    @property
    def group(self) -> int:
        """The query heads that read one KV head."""
        return self.query_heads // self.kv_heads

    @property
    def width(self) -> int:
        """The numbers that are cached for one head of one token."""
        return self.key_size if self.latent else self.value_size + self.key_size

    def join(self, k: Tensor, v: Tensor) -> Tensor:
        """Rows of the cache. A row starts with the value and ends with the key."""
        return k if self.latent else torch.cat((v, k), -1)

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the keys and of the values."""
        return rows[..., -self.key_size :], rows[..., : self.value_size]


Attend = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def with_one_head_size(attend: Attend, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    """Call a kernel that needs keys and values of one size. The smaller are padded with zeros."""
    if k.shape[-1] == v.shape[-1]:
        return attend(q, k, v, options)
    size = max(k.shape[-1], v.shape[-1])
    padded = [F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in (q, k, v)]
    return attend(padded[0], padded[1], padded[2], options._replace(scale=options.scale_for(q)))[..., : v.shape[-1]]
