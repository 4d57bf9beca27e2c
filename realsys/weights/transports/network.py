"""The network transport: a server fetches blocks from all ranks at once, as deltas from the version that it holds."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, BinaryIO

import numpy as np

from realsys.models.cuda.streams import side_stream
from realsys.models.cuda.transfer import Download
from realsys.models.tensor_file import header
from realsys.protocol import Version, WeightsRefused
from realsys.weights.assembler import Assembler
from realsys.weights.delta import NO_CHANGES, Delta, find_delta
from realsys.weights.device_copy import Deltas, DeviceCopy
from realsys.weights.endpoint import Commands, Connection
from realsys.weights.serialization import check_header, read_header
from realsys.weights.shards import CHUNK_BYTES, Block
from realsys.weights.transports.file import FileSender, ask_for_files, path_of, published
from realsys.weights.transports.interface import PublishedShard
from realsys.weights.transports.relay import Relay, RelayedRequest
from realsys.weights.version import Key, key_of

DELTAS_A_REQUEST = 8  # about 3 MB. With one, the requests' own cost would set the pace
REQUESTS_IN_FLIGHT = 8
CHUNKS_IN_FLIGHT = 4

Ask = Callable[..., "Future[Any]"]  # takes a rank's endpoint, a command and its arguments


class NetworkSender:
    """Serves the deltas that the rank's GPU has found, and else the file transport's files.

    Deltas between files are found at the first request, and kept for other receivers.
    """

    def __init__(self, files: FileSender, copy: DeviceCopy, threads: Executor) -> None:
        self.commands: Commands = {
            "header": self._header,
            "deltas": self._find_deltas,
            "chunk": self._chunk,
            "hold": self._claim,
        }
        self._files, self._copy, self._threads = files, copy, threads
        self._deltas: Deltas = {}
        self._snapshot: PublishedShard | None = None
        self._head, self._blocks = b"", list[Block]()  # the same for every version

    def publish(self, snapshot: PublishedShard) -> dict[str, Any]:
        with snapshot.reading() as shard:
            self._snapshot, self._head, self._blocks = snapshot, header(shard.like), shard.blocks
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
        self._copy.has_remote_readers = True
        self._files.claim(receiver, [key, base] if base else [key])

    def _header(self, receiver: str, key: Key) -> bytes:
        return self._head

    def _find_deltas(self, receiver: str, key: Key, base: Key, *, start: int, stop: int) -> Any:
        """For each of those blocks, its changes since `base`, or None if it must be fetched whole."""
        self._claim(receiver, key, base)
        if found := self._copy.deltas.get((key, base)):
            return _gathered(found[start:stop])
        with self._files.lock:
            if (key, base) not in self._deltas:
                if not path_of(self._files.folder, base).exists():
                    return [None for _ in self._blocks[start:stop]]
                written = self._files.write_on_request(receiver, key)
                compare = functools.partial(self._compare, key, base, written)
                self._deltas[key, base] = [self._threads.submit(compare, each) for each in self._blocks]
            return _gathered(self._deltas[key, base][start:stop])

    def _compare(self, key: Key, base: Key, written: "Future[str]", block: Block) -> Delta | None:
        def chunks(file: BinaryIO) -> Iterator[np.ndarray]:
            for _, size in _chunk_ranges(block):
                yield np.frombuffer(file.read(size), f"u{block.width}", size // block.width)

        concurrent.futures.wait([written])  # if that fails, so does the request for the whole block
        with (
            contextlib.suppress(WeightsRefused, ValueError),  # a file is gone, or cut short
            self._open(base, block.offset) as old,
            self._open(key, block.offset) as new,
        ):
            return find_delta(zip(chunks(old), chunks(new), strict=True), block.length)
        return None

    def _chunk(
        self, receiver: str, key: Key, base: Key | None = None, *, offset: int, size: int
    ) -> "bytes | Future[bytes]":
        self._claim(receiver, key, base)
        if not 0 < size <= CHUNK_BYTES:
            raise ValueError(f"a chunk has 1 to {CHUNK_BYTES} bytes, not {size}")
        snapshot = self._snapshot
        if snapshot and snapshot.is_copy and snapshot.key == key and not path_of(self._files.folder, key).exists():
            return self._threads.submit(self._download, snapshot, offset, size)
        with self._open(key, offset) as file:
            return file.read(size)

    def _download(self, snapshot: PublishedShard, offset: int, size: int) -> bytes:
        with snapshot.reading() as shard, side_stream(shard.device):
            assert self._copy.buffer
            return Download(self._copy.buffer.tensor[offset : offset + size]).wait().numpy().tobytes()

    def _open(self, key: Key, offset: int) -> BinaryIO:
        try:
            file = open(path_of(self._files.folder, key), "rb")  # noqa: SIM115
        except FileNotFoundError:
            raise WeightsRefused("the trainer no longer has it") from None
        file.seek(len(read_header(file)) + offset)
        return file


class NetworkFetcher:
    def __init__(self, connection: Connection, relay: Relay | None) -> None:
        self._connection, self._relay = connection, relay

    def fetch(self, version: Version, shards: list[int], assembler: Assembler, held: Key | None) -> None:
        relays = version.get("relays") if self._relay else None
        ask, ask_trainer = (functools.partial(self._ask, key_of(version), route) for route in (relays, None))
        first, wrong = shards[0], shards
        check_header(ask(version["shards"][first]["source"], "header").result(), assembler.layout.shard_like(first))
        ask_for_files([shard for shard in shards if assembler.checksum_kind(shard) == "checksum"], assembler, ask)
        if not held and not version["number"]:  # version 0 is usually the model that the server has loaded
            for block in itertools.chain.from_iterable(map(assembler.layout.blocks, shards)):
                assembler.patch(block, NO_CHANGES)
            wrong = assembler.verify(shards)
        wrong = _fill(assembler, wrong, ask, held)
        if wrong and (held or relays is not None):
            print(f"version {version['number']} came with another checksum, so it is fetched whole from the trainer")
            wrong = _fill(assembler, wrong, ask_trainer, None)
        if wrong:
            raise WeightsRefused("it does not have the trainer's checksum")
        # This releases the claim on the previous version. If it fails, the weights are right all the same.
        concurrent.futures.wait([ask(version["shards"][shard]["source"], "hold") for shard in shards])

    def _ask(
        self,
        key: Key,
        relays: list[str] | None,
        source: str,
        command: str,
        base: Key | None = None,
        extra_seconds: float = 0,
        **args: Any,
    ) -> "Future[Any]":
        request = RelayedRequest(source, command, key, base, extra_seconds, args)
        return (
            self._relay.ask(request, relays) if self._relay and relays is not None else request.send(self._connection)
        )


def _fill(assembler: Assembler, shards: list[int], ask: Ask, base: Key | None) -> list[int]:
    """Fetch the shards, as deltas from `base` where there are any. Returns those that have the wrong checksum."""
    sources = [shard["source"] for shard in assembler.shards]
    whole = (
        _fetch_deltas(assembler, shards, ask, base) if base else [each for (each,) in _in_turn(assembler, shards, 1)]
    )
    # A few blocks, such as float32 routers, can come from a rank's GPU. A whole shard may outlast that copy.
    counts = collections.Counter(block.shard for block in whole)
    ask_for_files([each for each in counts if counts[each] == len(assembler.layout.blocks(each))], assembler, ask)
    ranges = ((sources[block.shard], *each) for block in whole for each in _chunk_ranges(block))
    requests = ((size, ask(source, "chunk", base, offset=offset, size=size)) for source, offset, size in ranges)
    replies, left = _ahead(requests, CHUNKS_IN_FLIGHT), memoryview(b"")
    for chunk in itertools.chain.from_iterable(map(assembler.chunks, whole)):
        empty = chunk.data  # it may end within a reply, where a tensor does
        while empty:
            if not left:
                size, reply = next(replies)
                if len(left := memoryview(reply.result())) != size:
                    raise WeightsRefused("the trainer's file is cut short")
            count = min(len(empty), len(left))
            empty[:count] = left[:count]
            empty, left = empty[count:], left[count:]
    return assembler.verify(shards)


def _fetch_deltas(assembler: Assembler, shards: list[int], ask: Ask, base: Key) -> list[Block]:
    """Returns the blocks that have no delta."""

    def request(blocks: list[Block]) -> tuple[list[Block], "Future[Any]"]:
        source = assembler.shards[blocks[0].shard]["source"]
        return blocks, ask(source, "deltas", base, start=blocks[0].number, stop=blocks[-1].number + 1)

    whole = []
    for blocks, reply in _ahead(map(request, _in_turn(assembler, shards, DELTAS_A_REQUEST)), REQUESTS_IN_FLIGHT):
        for block, delta in zip(blocks, reply.result(), strict=False):  # a block that is left out fails `verify`
            if delta is None:
                whole.append(block)
            else:
                assembler.patch(block, delta)
    return whole


def _in_turn(assembler: Assembler, shards: list[int], count: int) -> list[list[Block]]:
    """Each shard's first `count` blocks, then each one's next, and so on, so that all ranks send at once."""
    lists = map(assembler.layout.blocks, shards)
    runs = (blocks[start : start + count] for blocks in lists for start in range(0, len(blocks), count))
    return sorted(runs, key=lambda blocks: blocks[0].number)


def _gathered(futures: list["Future[Any]"]) -> "Future[list[Any]]":
    """Their results, without a thread that waits for them."""
    gathered, results = Future[list[Any]](), list[Any]()

    def collect(done: "Future[Any] | None" = None) -> None:
        try:
            results.extend([done.result()] if done else [])
        except Exception as error:
            gathered.set_exception(error)
        else:
            if len(results) < len(futures):
                futures[len(results)].add_done_callback(collect)
            else:
                gathered.set_result(results)

    collect()
    return gathered


def _chunk_ranges(block: Block) -> Iterator[tuple[int, int]]:
    for start in range(0, block.size, CHUNK_BYTES):
        yield block.offset + start, min(CHUNK_BYTES, block.size - start)


def _ahead(requests: Iterable[Any], count: int) -> Iterator[Any]:
    """Keep `count` requests in flight, so that the source, the network and this process work at once."""
    asked = collections.deque[Any]()
    for request in requests:
        asked.append(request)
        if len(asked) == count:
            yield asked.popleft()
    yield from asked
