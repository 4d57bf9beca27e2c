"""The group of vLLM's `nccl` weight transfer, for a sender or a receiver.

On GPUs it is a bare NCCL communicator. Its ranks share an id, which rank 0 sends over HTTP or puts in a TCPStore.
vLLM has nothing for CPUs. There, realsys's own programs make the same broadcasts over gloo, and meet at the store.
"""

import contextlib
import pickletools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from realsys.models.cuda import nccl
from realsys.models.cuda.streams import side_stream
from realsys.weights.packing import PackedLayout, unpack
from realsys.weights.transports.process_group import Spec, WeightUpdateGroup

_ID_KEY = "broadcast_from/0/0"
_PING_SECONDS = 1.0


class VllmGroup:
    """The constructor waits for all ranks. Every wait ends within `timeout`, and raises RuntimeError if a rank is lost.

    `meeting` is NCCL's unique id, or the store that rank 0 hosts. Under NCCL, rank 0 must be given the id.
    """

    def __init__(self, meeting: bytes | Any, rank: int, size: int, timeout: float, device: torch.device) -> None:
        self.device, self._timeout = device, timeout
        self._store = None if isinstance(meeting, bytes) else meeting
        self._cancelled, self._in_use = threading.Event(), threading.Lock()
        self._nccl: nccl.Communicator | None = None
        if device.type != "cuda":
            self._gloo = WeightUpdateGroup(self._store, "vllm", rank, size, "gloo", timeout, device)
            return
        unique_id = _id_in_pickle(self._store.get(_ID_KEY)) if self._store else meeting
        self._nccl = nccl.Communicator(device, self._cancelled)
        with self._watching_store():
            self._nccl.join(unique_id, rank, size, timeout)
            self._nccl.warm_up(timeout)

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        """Send or fill `tensor`, which is contiguous and on `device`."""
        with self._in_use:
            if self._cancelled.is_set():
                raise RuntimeError("the group is closed")
            if self._nccl:
                torch.cuda.current_stream(self.device).synchronize()  # the communicator has a stream of its own
                self._nccl.broadcast(tensor, root, self._timeout)
            else:
                self._gloo.send([tensor], root)
        return tensor

    def receive(self, specs: Sequence[Spec], root: int, layout: PackedLayout | None) -> Iterator[dict[str, Tensor]]:
        """Yields tensors as they arrive: packed as `layout` says, or else in a broadcast each."""

        def next_tensor(shape: int | list[int], dtype: torch.dtype = torch.uint8) -> Tensor:
            return self.broadcast(torch.empty(shape, dtype=dtype, device=self.device), root)

        single = ({spec.name: next_tensor(spec.shape, spec.dtype)} for spec in specs)
        batches = single if layout is None else unpack(specs, layout, next_tensor)
        with self._watching_store():
            while True:
                with side_stream(self.device):
                    tensors = next(batches, None)
                if tensors is None:
                    return
                yield tensors

    def close(self) -> None:
        """Any thread may call this. A wait under NCCL is given up."""
        self._cancelled.set()
        if self._nccl:
            with self._in_use:
                self._nccl.close()

    @contextlib.contextmanager
    def _watching_store(self) -> Iterator[None]:
        """Within a host NCCL does not notice that a peer has died. But rank 0's store dies with it."""
        done = threading.Event()

        def watch(store: Any) -> None:
            try:
                while not done.wait(_PING_SECONDS):
                    store.check([_ID_KEY])
            except RuntimeError:
                self._cancelled.set()

        if self._nccl and self._store:
            threading.Thread(target=watch, args=(self._store,), daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _id_in_pickle(data: bytes) -> bytes:
    """vLLM pickles the id. Its bytes are picked out of the opcodes, which are never run."""
    try:
        found = [arg for _, arg, _ in pickletools.genops(data[:4096]) if isinstance(arg, bytes)]
    except ValueError:
        found = []
    if [len(each) for each in found] != [nccl.UNIQUE_ID_BYTES]:
        raise RuntimeError("the trainer's store does not hold an NCCL id as vLLM writes it")
    return found[0]
