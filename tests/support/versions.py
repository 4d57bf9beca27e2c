"""Versions as files alone, without a publisher's sockets."""

import contextlib

from realsys.weights.assembler import DeviceAssembler, HostAssembler
from realsys.weights.serialization import device_of
from realsys.weights.shards import ShardLayout
from realsys.weights.transports.file import read_file, write_file


def write_shard(shard, path):
    return {"path": str(path), "checksum": write_file(shard, path)}


def read_version(version, current):
    kind = DeviceAssembler if device_of(current).type == "cuda" else HostAssembler
    with contextlib.closing(
        kind(ShardLayout(current, len(version["shards"])), version["shards"], current)
    ) as assembler:
        for shard in assembler.missing:
            read_file(shard, assembler)
    return assembler.tensors
