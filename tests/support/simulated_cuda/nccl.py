"""libnccl for threads of one process, with non-blocking communicators. A lost peer is never noticed."""

import collections
import contextlib
import ctypes
import os
import threading
from unittest import mock

from realsys.models.cuda import nccl

SUCCESS, INVALID_ARGUMENT, INVALID_USAGE, IN_PROGRESS = 0, 4, 5, 7


class Nccl:
    def __init__(self):
        self.ranks = {}  # by handle, those that have not been aborted: the group's id, the rank and the group's size
        self._lock, self._handles = threading.Lock(), iter(range(1, 1 << 30))
        self._calls = collections.Counter()  # by handle
        self._arrived = collections.defaultdict(dict)  # by group and call: each rank's operation and address
        self._status = {}  # by group and call, once all ranks have made it

    def ncclGetErrorString(self, status):
        return {INVALID_ARGUMENT: b"invalid argument", INVALID_USAGE: b"invalid usage"}[status.value]

    def ncclGetUniqueId(self, made):
        ctypes.memmove(made, os.urandom(128), 128)
        return SUCCESS

    def ncclCommInitRankConfig(self, handle, size, unique_id, rank, config):
        if (config[0].magic, config[0].blocking) != (0xCAFEBEEF, 0) or not 0 <= rank.value < size.value:
            return INVALID_ARGUMENT
        handle[0] = next(self._handles)
        self.ranks[handle[0]] = bytes(unique_id), rank.value, size.value
        return self._arrive(handle[0], ("init", size.value))

    def ncclAllReduce(self, source, target, count, dtype, operation, handle, stream):
        return self._arrive(handle.value, ("all-reduce", count.value, dtype.value, operation.value))

    def ncclBroadcast(self, source, target, count, dtype, root, handle, stream):
        size = count.value * {1: 1, 7: 4}[dtype.value]
        return self._arrive(handle.value, ("broadcast", size, root.value), target.value)

    def ncclCommGetAsyncError(self, handle, status):
        status[0] = self._status.get((self.ranks[handle.value][0], self._calls[handle.value]), IN_PROGRESS)
        return SUCCESS

    def ncclCommAbort(self, handle):
        with self._lock:
            group, rank, _ = self.ranks.pop(handle.value)
            self._arrived[group, self._calls[handle.value]].pop(rank, None)
        return SUCCESS

    def _arrive(self, handle, operation, address=None):
        group, rank, size = self.ranks[handle]
        with self._lock:
            self._calls[handle] += 1
            arrived = self._arrived[call := (group, self._calls[handle])]
            arrived[rank] = operation, address
            if len(arrived) == size:
                agree = all(theirs == operation for theirs, _ in arrived.values())
                if agree and operation[0] == "broadcast":
                    for _, target in arrived.values():
                        ctypes.memmove(target, arrived[operation[2]][1], operation[1])
                self._status[call] = SUCCESS if agree else INVALID_USAGE
        return IN_PROGRESS


@contextlib.contextmanager
def simulated_nccl():
    with mock.patch.object(nccl, "library", mock.Mock(return_value=Nccl())) as library:
        yield library()
