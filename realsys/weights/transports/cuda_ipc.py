"""The CUDA IPC transport: the trainer copies a version into one buffer on its GPU, and servers on its host copy that.

No lock spans the two processes, so neither can block the other. A copy that the next version has overwritten in part
fails its checksum.
"""

from typing import Any

import torch
from torch import Tensor

from realsys.models.cuda.driver import DriverError
from realsys.models.cuda.ipc import ExportedMemory, copy_from_handle
from realsys.models.trial import TrialFailed, log_failed_trial, passes_trial
from realsys.protocol import Version, WeightsRefused
from realsys.weights.checksum import device_checksum
from realsys.weights.endpoint import Commands, Connection
from realsys.weights.serialization import Weights, check_header, device_of, flat_size, header, views
from realsys.weights.transports.interface import PublishedWeights
from realsys.weights.version import Key

_NAME = "CUDA IPC"


class IpcSender:
    """Allocates its GPU buffer at the first version, and frees it if no server turns out to use it."""

    def __init__(self, enabled: bool) -> None:
        self.commands: Commands = {"ipc_handle": self._handle, "ipc_failed": self._forget}
        self._enabled = enabled
        self._buffer: ExportedMemory | None = None
        self._export: tuple[PublishedWeights, bytes, bytes] | None = None  # the weights, header and IPC handle
        self._readers: set[str] = set()  # the receivers that have asked for a handle, and not failed their trial
        self._servers_known = False

    def publish(self, snapshot: PublishedWeights) -> dict[str, Any]:
        weights = snapshot.weights
        if self._servers_known and not self._readers:
            self.close()
        elif self._enabled and not self._buffer and device_of(weights).type == "cuda":
            self._enabled = passes_trial(_NAME, "versions go through files", lambda: self._allocate(weights))
        if not self._buffer:
            return {}
        copy, head = views(self._buffer.tensor, weights), header(weights)
        for name, tensor in weights.items():
            copy[name].copy_(tensor.detach())
        checksum = device_checksum(head, self._buffer.tensor)  # which also waits for the copies
        snapshot.move_to(copy)
        self._export = snapshot, head, self._buffer.handle
        return {"device_checksum": checksum}

    def release(self, oldest: Key) -> None:
        self._servers_known = True

    def close(self) -> None:
        buffer, self._buffer, self._export = self._buffer, None, None
        if buffer:
            buffer.free()

    def _allocate(self, weights: Weights) -> None:
        torch.cuda.empty_cache()  # the driver can't use what torch has cached
        self._buffer = ExportedMemory(flat_size(weights), device_of(weights))

    def _handle(self, receiver: str, key: Key) -> list[bytes] | None:
        """The header and the handle, if the buffer holds that version."""
        self._readers.add(receiver)  # first, so that `publish` never frees a buffer whose handle is given out
        if not (export := self._export):
            return None
        snapshot, head, handle = export
        return [head, handle] if snapshot.key == key and not snapshot.expired else None

    def _forget(self, receiver: str, key: Key) -> None:
        self._readers.discard(receiver)


class IpcFetcher:
    """The first copy from each trainer is the trial, since only trying shows whether two GPUs can reach each other."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._passed: dict[str, bool] = {}  # by the trainer's endpoint

    def fetch(self, version: Version, current: Weights, held: Key | None) -> dict[str, Tensor] | None:
        device, source, ask = device_of(current), version["source"], self._connection.ask
        if device.type != "cuda" or not self._connection.is_local(version) or self._passed.get(source) is False:
            return None
        if not (export := ask(version, "ipc_handle").result()):
            return None
        head, handle = export
        check_header(head, current)
        flat = torch.empty(flat_size(current), dtype=torch.uint8, device=device)
        try:
            copy_from_handle(handle, flat)
            if device_checksum(head, flat) != version["device_checksum"]:
                raise TrialFailed("the copy does not have the trainer's checksum")
        except (DriverError, TrialFailed) as error:
            if not ask(version, "ipc_handle").result():
                return None  # the version was replaced during the copy, so IPC may be fine
            if source in self._passed:
                raise WeightsRefused(str(error)) from None
            log_failed_trial(_NAME, "this server reads versions from files", error)
            self._passed[source] = False
            ask(version, "ipc_failed").result()
            return None
        self._passed[source] = True
        return views(flat, current)
