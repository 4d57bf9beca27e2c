"""Routing replay in the trainer, and the experts' load."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from realsys.distributed import ProcessGroup
from realsys.errors import ConfigError
from realsys.models.cuda.transfer import upload
from realsys.models.routing import ForcedRouter, RoutingShape, forcible_routers, recording, watch_routing
from realsys.models.trial import TrialFailed, log_failed_trial
from realsys.training.accumulator import MetricAccumulator
from realsys.training.packing import PackedRow


class Routers:
    """The routers of a network's expert layers. Until `attach` has found some, the other methods do nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shape: RoutingShape | None = None
        self._routers: list[ForcedRouter] = []
        self._counts: Tensor | None = None  # [layers, experts]: this step's trained tokens
        self._known: list[bool] = []  # for each token of the last pass, whether it was forced

    def attach(self, model: Any, replay: bool | None) -> None:
        """`replay` is `trainer.routing_replay`. Call this before `use_fast_path`, and before sharding."""
        self._shape = watch_routing(model)
        if replay and not self._shape:
            raise ConfigError(f"trainer.routing_replay: {type(model).__name__} has no routing to replay; leave it out")
        if self._shape and replay is not False:
            try:
                self._routers = forcible_routers(model)
            except (TrialFailed, RuntimeError) as error:
                if replay:
                    raise ConfigError(f"trainer.routing_replay can't force {type(model).__name__}: {error}") from None
                log_failed_trial("routing replay", "the trainer's routers choose for themselves", error)

    @property
    def replay(self) -> bool:
        return bool(self._routers)

    def force(self, batch: PackedRow | None) -> None:
        """Call this before each forward pass. It holds until the next call, and so for recomputation in backward."""
        for router in self._routers:
            router.forced = None
        self._known = []
        if self._shape and self._routers and batch and any(item.sample.routing for item in batch.items):
            rows = list(_rows(batch))
            self._known = [bool(row) for row in rows]
            forced = upload(_decoded(rows, self._shape), self._device).long()
            for router, columns in zip(self._routers, forced.split(self._shape.chosen, 1), strict=True):
                router.forced = columns

    @contextlib.contextmanager
    def measuring(self, batch: PackedRow, metrics: MetricAccumulator) -> Iterator[None]:
        """Around a forward pass. Only positions that predict a trained token count, so packing changes nothing."""
        with recording() as choices:
            yield
        if not self._shape:
            return
        sources = upload(batch.own_sources, self._device, torch.long)
        if self._counts is None:
            self._counts = torch.zeros(len(choices), self._shape.experts, dtype=torch.long, device=self._device)
        for counts, choice in zip(self._counts, choices, strict=True):
            chosen = choice.experts.index_select(0, sources).flatten()
            counts.index_add_(0, chosen, torch.ones_like(chosen))
        if known := [at for at in batch.own_sources if self._known and self._known[at]]:
            missed = torch.zeros(len(self._known), device=self._device)
            for router, choice in zip(self._routers, choices, strict=True):
                own = router.own[router.decisive].view_as(choice.experts)
                missed += (choice.experts[:, :, None] != own[:, None]).all(2).sum(1)
            shares = missed.index_select(0, upload(known, self._device)) / sum(self._shape.chosen)
            metrics.add({"experts/rerouted": shares})

    def take_load(self, process_group: ProcessGroup) -> dict[str, float]:
        """The load since the last call, summed over all ranks, which must all call this."""
        if not self._shape:
            return {}
        own, self._counts = [] if self._counts is None else self._counts.tolist(), None
        counts = torch.tensor([each for each in process_group.all_gather(own) if each], dtype=torch.float64).sum(0)
        if not counts.any():
            return {}
        return {
            "experts/max_load": float((counts.amax(1) / counts.mean(1)).mean()),
            "experts/idle": float((counts == 0).double().mean()),
        }


def _rows(batch: PackedRow) -> Iterator[bytes]:
    """The routing of each token in the batch's row, which is empty where none was recorded."""
    for item, (shared, length) in zip(batch.items, batch.branches, strict=True):
        yield from (rows := item.sample.routing[shared : shared + length])
        yield from [b""] * (length - len(rows))


def _decoded(rows: list[bytes], shape: RoutingShape) -> Tensor:
    """[tokens, choices], with -1 for the empty rows."""
    decoded = torch.full((len(rows), sum(shape.chosen)), -1, dtype=torch.int16)
    if known := [at for at, row in enumerate(rows) if row]:
        decoded[known] = torch.frombuffer(bytearray().join(rows), dtype=shape.dtype).view(len(known), -1).short()
    return decoded
