"""The CUDA IPC transport: a server copies the shards that ranks on its host keep on their GPUs.

No lock spans the two processes, so neither can block the other. A copy that the next version has overwritten in part
fails its checksum.
"""

from typing import Any

from realsys.models.cuda.driver import DriverError
from realsys.models.cuda.ipc import open_handle
from realsys.models.tensor_file import header
from realsys.models.trial import TrialFailed, log_failed_trial
from realsys.protocol import Version, WeightsRefused
from realsys.weights.assembler import Assembler, DeviceAssembler
from realsys.weights.device_copy import DeviceCopy
from realsys.weights.endpoint import Commands, Connection
from realsys.weights.serialization import check_header
from realsys.weights.transports.interface import PublishedShard
from realsys.weights.version import Key, key_of


class IpcSender:
    def __init__(self, copy: DeviceCopy) -> None:
        self.commands: Commands = {"ipc_handle": self._handle, "ipc_failed": self._forget}
        self._copy = copy
        self._export: tuple[PublishedShard, bytes, bytes] | None = None  # with its header and IPC handle

    def publish(self, snapshot: PublishedShard) -> dict[str, Any]:
        with snapshot.reading() as shard:
            self._export = (snapshot, header(shard.like), self._copy.buffer.handle) if self._copy.buffer else None
        return {}

    def release(self, oldest: Key) -> None:
        pass

    def close(self) -> None:
        self._export = None

    def _handle(self, receiver: str, key: Key) -> list[bytes] | None:
        """The header and the handle, if the buffer holds that version."""
        self._copy.ipc_readers.add(receiver)  # first, so that a buffer whose handle is given out is never freed
        if not (export := self._export):
            return None
        snapshot, head, handle = export
        return [head, handle] if snapshot.key == key and not snapshot.expired else None

    def _forget(self, receiver: str, key: Key) -> None:
        self._copy.ipc_readers.discard(receiver)


class IpcFetcher:
    """The first copy from each rank is the trial, since only trying shows whether two GPUs can reach each other."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._passed: dict[str, bool] = {}  # by the rank's endpoint

    def fetch(self, version: Version, shards: list[int], assembler: Assembler, held: Key | None) -> None:
        for shard in shards:
            source = version["shards"][shard]["source"]
            reachable = self._connection.is_local(source) and self._passed.get(source, True)
            if reachable and isinstance(assembler, DeviceAssembler):
                self._copy(source, key_of(version), shard, assembler)

    def _copy(self, source: str, key: Key, shard: int, assembler: DeviceAssembler) -> None:
        ask = self._connection.ask
        if not (export := ask(source, "ipc_handle", key).result()):
            return
        head, handle = export
        check_header(head, assembler.layout.shard_like(shard))
        try:
            with open_handle(handle) as copy_from:
                for block in assembler.layout.blocks(shard):
                    assembler.copy(block, copy_from)
            if assembler.verify([shard]):
                raise TrialFailed("the copy does not have the trainer's checksum")
        except (DriverError, TrialFailed) as error:
            if not ask(source, "ipc_handle", key).result():
                return  # the version was replaced during the copy, so IPC may be fine
            if source in self._passed:
                raise WeightsRefused(str(error)) from None
            if all(self._passed.values()):
                log_failed_trial("CUDA IPC", "this server reads versions from files", error)
            self._passed[source] = False
            ask(source, "ipc_failed", key).result()
        else:
            self._passed[source] = True
