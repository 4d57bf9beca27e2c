"""A server's way to a version: its file on the trainer's host, and from elsewhere the changes, over the network."""

import collections
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
from torch import Tensor

from realsys.addresses import url_host
from realsys.control.client import Client
from realsys.control.security import Secret
from realsys.weights.layout import Checksum, Weights, blank, check_header, header, pieces
from realsys.weights.transports import file as files
from realsys.weights.transports.delta import apply_changes
from realsys.weights.transports.file import Key
from realsys.weights.transports.relay import Fetched, Relay
from realsys.weights.version import Version, WeightsRefused, refusing

PIECE_SECONDS = 120.0
PIECES_IN_FLIGHT = 4

Receive = Callable[[Version, Weights], dict[str, Tensor]]


class Receiver:
    """`host` is the address that this server is bound to. Without one, it never looks at the trainer's folder."""

    def __init__(
        self, secret: Secret, host: str | None, heartbeat: float | None = None, relay: Relay | None = None
    ) -> None:
        self._client, self._host, self._heartbeat, self._name = Client(secret), host, heartbeat, os.urandom(8).hex()
        self._held: Key | None = None
        self._relay = relay

    def receive(self, version: Version, current: Weights) -> dict[str, Tensor]:
        """New tensors with the trainer's checksum. `current` is what serves now, and stays as it is."""
        near = self._host and version["source"].startswith(f"tcp://{url_host(self._host)}:")
        if near and os.path.exists(version["path"]):
            tensors = files.receive(version, current)
        elif not self._held and not version["number"] and _checksum(current) == version["checksums"]:
            tensors = dict(current)  # the model as the server has loaded it, which spares every server a whole copy
        else:
            tensors = self._fetch_from_relay(version, current) if "relay" in version else {}
            with refusing(version):
                tensors = tensors or self._fetch(version, current)
        self._held = _key(version)
        return tensors

    def close(self) -> None:
        self._client.close()

    def _fetch_from_relay(self, version: Version, current: Weights) -> dict[str, Tensor]:
        try:
            with refusing(version):
                return self._fetch({**version, "source": version["relay"]}, current)
        except WeightsRefused as error:
            print(f"the trainer is asked instead of the server at {version['relay']}: {error}")
            return {}

    def _fetch(self, version: Version, current: Weights) -> dict[str, Tensor]:
        tensors = blank(current)
        check_header(head := self._ask(version, self._held, "header").result(), tensors)
        if not (self._held and self._fill(tensors, version, head, self._held, current)):
            if self._held:
                print(f"the changes up to version {version['number']} gave another checksum, so it is fetched whole")
            if not self._fill(tensors, version, head, None, tensors):
                raise WeightsRefused("it does not have the trainer's checksum")
        self._ask(version, None, "hold").result()  # the version before may go
        return tensors

    def _fill(self, tensors: Weights, version: Version, head: bytes, base: Key | None, current: Weights) -> bool:
        """Whether `tensors` now have the version's checksum. `current` is believed to be the version `base`."""
        checksum, fetched, offset = Checksum(head), Fetched(_key(version), base, head, {}, {}), len(head)
        for (piece, reply), old in zip(self._replies(tensors, version, base, len(head)), pieces(current), strict=True):
            try:
                if isinstance(sent := reply.result(), bytes):
                    piece[:] = np.frombuffer(sent, piece.dtype)
                else:
                    piece[:] = old
                    apply_changes(piece, sent)
                    fetched.changes[offset] = sent
            except ValueError:
                return False
            checksum.update(piece.data)
            fetched.pieces[offset], offset = piece, offset + piece.nbytes
        if (whole := checksum.hexdigest() == version["checksums"]) and self._relay:
            self._relay.fetched = fetched
        return whole

    def _replies(
        self, tensors: Weights, version: Version, base: Key | None, offset: int
    ) -> Iterator[tuple[np.ndarray, "Future[Any]"]]:
        """A few pieces are asked for ahead, so that the source, the network and this process work at once."""
        asked = collections.deque[tuple[np.ndarray, Future[Any]]]()
        for piece in pieces(tensors):
            reply = self._ask(version, base, "piece", offset=offset, size=piece.nbytes, width=piece.itemsize)
            asked.append((piece, reply))
            offset += piece.nbytes
            if len(asked) == PIECES_IN_FLIGHT:
                yield asked.popleft()
        yield from asked

    def _ask(self, version: Version, base: Key | None, command: str, **args: Any) -> "Future[Any]":
        args |= {"receiver": self._name, "versions": [_key(version), base] if base else [_key(version)]}
        name = "that server" if version["source"] == version.get("relay") else "the trainer"
        return self._client.call(version["source"], name, command, args, PIECE_SECONDS, self._heartbeat)


def _checksum(weights: Weights) -> str:
    checksum = Checksum(header(weights))
    for piece in pieces(weights):
        checksum.update(piece.data)
    return checksum.hexdigest()


def _key(version: Version) -> Key:
    return version["rollback"], version["number"]
