"""The network transport: a server fetches a version's file in chunks, as deltas from the version that it holds."""

import collections
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
from torch import Tensor

from realsys.protocol import Version, WeightsRefused
from realsys.weights.checksum import Checksum
from realsys.weights.chunks import CHUNK_BYTES, Assembler, chunk_sizes, read_chunks
from realsys.weights.endpoint import Commands, Connection
from realsys.weights.serialization import Weights, check_header, header, read_header
from realsys.weights.transports.delta import Delta, apply_delta, find_delta
from realsys.weights.transports.file import FileSender, path_of, published, with_file
from realsys.weights.transports.interface import PublishedWeights
from realsys.weights.transports.relay import Fetched, Relay
from realsys.weights.version import Key, key_of, refusing

CHUNKS_IN_FLIGHT = 4


class NetworkSender:
    """Serves the file transport's files.

    Each delta is computed at the first request, and cached for other receivers.
    """

    def __init__(self, files: FileSender) -> None:
        self.commands: Commands = {"header": self._header, "chunk": self._chunk, "hold": self._claim}
        self._files = files
        self._deltas: dict[tuple[Key, Key], dict[tuple[int, int, int], Delta | None]] = {}

    def publish(self, snapshot: PublishedWeights) -> dict[str, Any]:
        self._drop_obsolete_deltas()
        return {}

    def release(self, oldest: Key) -> None:
        self._drop_obsolete_deltas()

    def close(self) -> None:
        self._deltas = {}

    def _drop_obsolete_deltas(self) -> None:
        with self._files.lock:
            kept = set(published(self._files.folder))
            self._deltas = {pair: deltas for pair, deltas in self._deltas.items() if kept.issuperset(pair)}

    def _claim(self, receiver: str, key: Key, base: Key | None = None) -> None:
        self._files.claim(receiver, [key, base] if base else [key])
        if not path_of(self._files.folder, key).exists():
            raise WeightsRefused("the trainer no longer has it")

    def _header(self, receiver: str, key: Key, base: Key | None = None) -> bytes:
        self._claim(receiver, key, base)
        with open(path_of(self._files.folder, key), "rb") as file:
            return read_header(file)

    def _chunk(
        self, receiver: str, key: Key, base: Key | None = None, *, offset: int, size: int, width: int
    ) -> Delta | bytes:
        """The `size` bytes at `offset`, whose elements have `width` bytes: as a delta from `base` if possible, else
        raw.
        """
        self._claim(receiver, key, base)
        if not 0 < size <= CHUNK_BYTES:
            raise ValueError(f"a chunk has 1 to {CHUNK_BYTES} bytes, not {size}")

        def read(version: Key) -> bytes:
            with open(path_of(self._files.folder, version), "rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)

        with self._files.lock:
            if not base or not path_of(self._files.folder, base).exists():
                return read(key)
            deltas, place = self._deltas.setdefault((key, base), {}), (offset, size, width)
            if place in deltas:
                return deltas[place] or read(key)
            old, new = read(base), read(key)
        if len(old) != len(new):
            return new
        deltas[place] = find_delta(np.frombuffer(old, f"u{width}"), np.frombuffer(new, f"u{width}"))
        return deltas[place] or new


class NetworkFetcher:
    """With a `relay`, what it fetches is passed on to other servers."""

    def __init__(self, connection: Connection, relay: Relay | None) -> None:
        self._connection, self._relay = connection, relay

    def fetch(self, version: Version, current: Weights, held: Key | None) -> dict[str, Tensor]:
        version = with_file(version, current, self._connection)
        if not held and not version["number"] and _checksum(current) == version["checksums"]:
            return dict(current)  # version 0 is the model that the server has already loaded
        if "relay" in version:
            try:
                with refusing(version):
                    return self._fetch({**version, "source": version["relay"]}, current, held)
            except WeightsRefused as error:
                print(f"the trainer is asked instead of the server at {version['relay']}: {error}")
        return self._fetch(version, current, held)

    def _fetch(self, version: Version, current: Weights, held: Key | None) -> dict[str, Tensor]:
        check_header(self._connection.ask(version, "header", held).result(), current)
        assembler = Assembler(current)
        if not (held and self._fill(assembler, version, held, current)):
            if held:
                print(f"the delta up to version {version['number']} gave another checksum, so it is fetched whole")
            if not self._fill(assembler, version, None, {}):
                raise WeightsRefused("it does not have the trainer's checksum")
        self._connection.ask(version, "hold").result()  # releases the claim on the previous version
        return assembler.tensors

    def _fill(self, assembler: Assembler, version: Version, base: Key | None, base_weights: Weights) -> bool:
        """Fetch every chunk into the assembler. Returns whether the result has the version's checksum."""
        fetched, old_chunks = Fetched(key_of(version), base, assembler.header, {}, {}), read_chunks(base_weights)
        for chunk, (offset, reply) in zip(assembler.chunks(), self._replies(assembler, version, base), strict=True):
            old = next(old_chunks, None)
            try:
                if isinstance(sent := reply.result(), bytes):
                    chunk[:] = np.frombuffer(sent, chunk.dtype)
                elif old is None:
                    return False  # a delta, though the whole chunk was asked for
                else:
                    chunk[:] = old
                    apply_delta(chunk, sent)
                    fetched.deltas[offset] = sent
            except ValueError:
                return False
            if self._relay:
                fetched.chunks[offset] = assembler.keep(chunk)
        if (whole := assembler.matches(version)) and self._relay:
            self._relay.fetched = fetched
        return whole

    def _replies(self, assembler: Assembler, version: Version, base: Key | None) -> Iterator[tuple[int, "Future[Any]"]]:
        """A few chunks are asked for ahead, so that the source, the network and this process work at once."""
        asked, offset = collections.deque[tuple[int, Future[Any]]](), len(assembler.header)
        for size, width in chunk_sizes(assembler.tensors):
            asked.append((offset, self._connection.ask(version, "chunk", base, offset=offset, size=size, width=width)))
            offset += size
            if len(asked) == CHUNKS_IN_FLIGHT:
                yield asked.popleft()
        yield from asked


def _checksum(weights: Weights) -> str:
    checksum = Checksum(header(weights))
    for chunk in read_chunks(weights):
        checksum.update(chunk.data)
    return checksum.hexdigest()
