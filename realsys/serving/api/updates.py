"""Weight updates of a standalone server. Tensors are staged while the old weights serve, and swapped in together."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from realsys.background import in_thread
from realsys.errors import ConfigError
from realsys.models.loading import load_model
from realsys.protocol import WeightsRefused
from realsys.serving.api.frontend import Frontend
from realsys.weights.staging import CheckpointNames, Staging, read_folder
from realsys.weights.transports.process_group import Spec, WeightUpdateGroup

GROUP_SECONDS = 300.0
MAX_GROUPS = 16  # a killed trainer never destroys its group, so the oldest ones are dropped

T = TypeVar("T")

_log = logging.getLogger("realsys")


@dataclass
class _JoinedGroup:
    group: WeightUpdateGroup
    sender: int
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # broadcasts are matched by order, so one bucket at a time


class Updates:
    """A method that fails raises WeightsRefused, and leaves the old version serving.

    Most senders don't mark the end of an update, so it is complete when every tensor has arrived. An incomplete one
    ends at `end`, or is dropped when a repeated tensor name or a new version label shows that the next has begun.
    """

    def __init__(self, frontend: Frontend, partial: bool, refusal: str | None = None) -> None:
        self._refusal = refusal  # set if this server accepts no updates: the reason
        self._frontend, self._engine, self._partial = frontend, frontend.engine, partial
        self._groups: dict[str, _JoinedGroup] = {}
        self._checkpoint_names = CheckpointNames(self._engine.model, self._engine.weights)
        self._staging = self._new_staging()
        self._label: str | None = None
        self._swapping = asyncio.Lock()  # versions are swapped in the order of their completion
        self.bracketed = False  # true between `begin` and `end`, when only `end` swaps

    async def from_folder(self, folder: str, label: str | None) -> None:
        self.discard()
        with refusing():
            self.check_room()
            staging, tensors = self._new_staging(), await self._in_background(read_folder, folder, self._engine.weights)
            if self._engine.weights.keys() - tensors.keys() and Path(folder, "config.json").is_file():
                # Some models are stored under other names than they have in memory. Loading one changes torch's
                # default dtype for a moment, so no step may run beside it.
                tensors = await self._frontend.between_steps(lambda: self._load(folder))
            await self._in_background(staging.add, tensors)
            await self._swap(staging.take(partial=False), label)

    async def join(self, name: str, store: Any, rank: int, size: int, backend: str, sender: int) -> None:
        self.leave(name)
        self.discard()
        with refusing():
            group = await in_thread(
                WeightUpdateGroup, store, name, rank, size, backend, GROUP_SECONDS, self._engine.device
            )
        self._groups[name] = _JoinedGroup(group, sender)
        if len(self._groups) > MAX_GROUPS:
            self.leave(next(iter(self._groups)))

    def leave(self, name: str) -> bool:
        return self._groups.pop(name, None) is not None

    def check(self, name: str, spec: Spec) -> None:
        with refusing():
            self._joined_group(name)
            self._staging.check(spec.name, spec.shape)

    async def receive(self, name: str, specs: list[Spec], label: str | None = None, flattened: bool = False) -> None:
        """Receive one bucket of tensors. It is checked only afterwards, or its sender would block until a timeout."""
        joined = self._joined_group(name)
        self.check_size(specs)
        async with joined.lock:
            relabelled = label and self._label and label != self._label
            if relabelled or self._staging.names & {spec.name for spec in specs}:
                self._restart()
            staging, self._label = self._staging, label or self._label
            with refusing():
                try:
                    tensors = await in_thread(joined.group.receive, specs, joined.sender, flattened)
                except RuntimeError as error:
                    if self._groups.get(name) is joined:
                        self.leave(name)
                    staging.invalidate(f"its sender was lost ({error})")
                    raise
                if staging is not self._staging:
                    raise WeightsRefused("another update has begun")
                if not staging.is_redundant(tensors):
                    await self._in_background(staging.add, tensors)
            if staging is self._staging and not staging.missing and not self.bracketed:
                await self.end()

    async def receive_all(self, batches: Iterator[dict[str, Tensor]]) -> None:
        """Stage tensors as they arrive. Raises RuntimeError if they stop coming.

        After a refused tensor the others are still received, or their sender would block.
        """
        staging = self._staging

        def drain() -> None:
            for tensors in batches:
                if not staging.fault:
                    with contextlib.suppress(WeightsRefused):
                        self._engine.cores.run_on_spare_core(staging.add, tensors)

        try:
            await in_thread(drain)
        except RuntimeError as error:
            staging.invalidate(f"its transfer failed ({error})")
            raise
        if staging.fault or staging is not self._staging:
            raise WeightsRefused(staging.fault or "another update has begun")

    def invalidate(self, fault: str) -> None:
        if self.bracketed:
            self._staging.invalidate(fault)

    def begin(self) -> None:
        self.discard()
        self.bracketed = True

    async def end(self, partial: bool = False, label: str | None = None, required: bool = False) -> None:
        """Swap in what has arrived. If nothing has, that is an error only if an update is `required`."""
        staging, label, self.bracketed = self._staging, label or self._label, False
        self._staging, self._label = self._new_staging(), None
        if staging.names or required:
            with refusing():
                await self._swap(staging.take(partial or self._partial), label)

    def discard(self) -> None:
        self._restart()
        self.bracketed = False

    async def relabel(self, label: str) -> None:
        def change() -> None:
            if self._engine.version is not None:
                self._engine.version = _version(label)

        await self._frontend.between_steps(change)

    def check_room(self) -> None:
        """Refuse if the memory plan has no room for an update, which would take memory from running requests."""
        if self._refusal:
            raise WeightsRefused(self._refusal)

    def check_size(self, specs: list[Spec]) -> None:
        if sum(spec.size for spec in specs) > 16 * sum(each.numel() for each in self._engine.weights.values()):
            raise WeightsRefused("the bucket's shapes add up to far more than the whole model")

    def _joined_group(self, name: str) -> _JoinedGroup:
        if name not in self._groups:
            raise WeightsRefused(f"there is no group named {name!r:.80}; set it up first")
        return self._groups[name]

    def _new_staging(self) -> Staging:
        engine = self._engine
        return Staging(
            engine.model, engine.weights, self._checkpoint_names, engine.ranks and engine.ranks.weights.stage()
        )

    def _restart(self) -> None:
        if self._staging.names:
            _log.warning("an update that was never finished is dropped")
        self._staging, self._label = self._new_staging(), None

    def _load(self, folder: str) -> dict[str, Tensor]:
        model = load_model(folder, self._engine.model.dtype, torch.device("cpu"))
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    async def _in_background(self, function: Callable[..., T], *args: Any) -> T:
        return await in_thread(self._engine.cores.run_on_spare_core, function, *args)

    async def _swap(self, tensors: dict[str, Tensor], label: str | None) -> None:
        def swap() -> None:
            self._engine.swap(new, _version(label) if label else _after(self._engine.version or 0))

        async with self._swapping:
            new = await self._in_background(self._engine.prepare, tensors)
            await self._frontend.between_steps(swap)


def _version(label: str) -> int | str:
    return int(label) if re.fullmatch("0|[1-9][0-9]{0,17}", label) else label


def _after(version: int | str) -> int | str:
    return version + 1 if isinstance(version, int) else f"{version}+"


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn errors into WeightsRefused, and log them: some senders retry, and never show the first error."""
    try:
        yield
    except (WeightsRefused, ConfigError, RuntimeError, OSError) as error:
        _log.warning(message := f"the update is refused, and the old weights go on serving: {error}")
        # The traceback is in a cycle with a thread's future, and would keep the memory that the next update needs.
        error.__traceback__ = error.__context__ = None
        raise WeightsRefused(message) from None
