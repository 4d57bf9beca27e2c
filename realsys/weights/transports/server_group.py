"""A group of one trainer rank, as rank 0, and one vLLM's or SGLang's ranks. So a lost server affects no other."""

import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from realsys.models.cuda import nccl
from realsys.protocol import Invitation
from realsys.weights.transports.process_group import WeightUpdateGroup, group_keys, host_store

# Ranks of one host can't connect unless they agree on this. SGLang turns it off, and NCCL's default is on.
NCCL_SETTINGS = {"NCCL_CUMEM_ENABLE": "0"}
PEER_SECONDS = 60.0  # for a server to join, or to ask for the next bucket
_SLOWEST_LINK = 100e6  # bytes a second
_LAZY_JOIN_SECONDS = 86400.0  # SGLang may join only at its first bucket, whose own deadline then ends the wait


class ServerGroup:
    """It joins and sends in a thread of its own. After any failure it is closed."""

    def __init__(self, backend: str, size: int, device: torch.device, host: str) -> None:
        self.closed = Future[str]()  # the reason
        self.invitation = Invitation(size=size, backend="nccl" if device.type == "cuda" else "gloo")
        self._device, self._cancelled, self._lock = device, threading.Event(), threading.Lock()
        self._thread = ThreadPoolExecutor(1, "realsys-broadcast")
        self._gloo: WeightUpdateGroup | None = None
        self._nccl = nccl.Communicator(device, self._cancelled) if device.type == "cuda" else None
        if backend == "vllm" and self._nccl:  # its other way to meet is a store with a pickle in it
            self.invitation["unique_id"] = nccl.unique_id()
            joining = self._thread.submit(self._join_vllm)
        else:
            self._store = host_store(host, 0, size, PEER_SECONDS)
            # SGLang refuses a name that a dead trainer has left behind. Over gloo, "vllm" is `realsys serve`.
            name = "vllm" if backend == "vllm" else f"realsys-{uuid.uuid4().hex[:12]}"
            self.invitation["store"] = host, self._store.port, name
            joining = self._thread.submit(self._join_at_store)
        joining.add_done_callback(self._close_if_failed)

    def send(self, data: Tensor) -> "Future[None]":
        """Queue one broadcast. On a GPU, the work that fills `data` must have ended."""
        with self._lock:
            if not self.closed.done():
                return self._thread.submit(self._broadcast, data)
        (dropped := Future[None]()).set_result(None)
        return dropped

    def wait(self, sending: "Future[None]", size: int) -> None:
        """Wait for a broadcast of `size` bytes, or until the group is closed."""
        try:
            if not self.closed.done():
                sending.result(_seconds_for(size))
        except Exception as error:
            self.close(str(error) or "the server did not take a bucket in time")

    def close(self, reason: str) -> None:
        with self._lock:
            if not self.closed.done():
                self.closed.set_result(reason)
                self._cancelled.set()
                self._thread.submit(self._leave)
                self._thread.shutdown(wait=False)

    def _join_vllm(self) -> None:
        assert self._nccl
        self._nccl.join(self.invitation["unique_id"], 0, self.invitation["size"], PEER_SECONDS)
        self._nccl.warm_up(PEER_SECONDS)

    def _join_at_store(self) -> None:
        name, size = self.invitation["store"][2], self.invitation["size"]
        if not self._nccl:
            self._gloo = WeightUpdateGroup(self._store, name, 0, size, "gloo", PEER_SECONDS, self._device)
            return
        # torch's NCCL group reads the id of its first communicator from this key.
        group_keys(self._store, name, "nccl").set("0", unique_id := nccl.unique_id())
        self._nccl.join(unique_id, 0, size, _LAZY_JOIN_SECONDS)

    def _broadcast(self, data: Tensor) -> None:
        if self._cancelled.is_set():
            return
        if self._nccl:
            self._nccl.broadcast(data, 0, _seconds_for(data.nbytes))
        elif self._gloo:
            self._gloo.send([data], 0)

    def _close_if_failed(self, joining: "Future[None]") -> None:
        if error := joining.exception():
            self.close(str(error))

    def _leave(self) -> None:
        self._gloo = self._store = None
        if self._nccl:
            self._nccl.close()


def _seconds_for(size: int) -> float:
    return PEER_SECONDS + size / _SLOWEST_LINK
