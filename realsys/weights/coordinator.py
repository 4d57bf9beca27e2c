"""The manager's part in a weight update: it tells servers to load the target version, and records the results."""

import collections

from realsys.control.client import EncodedCall
from realsys.control.errors import RemoteError, is_error
from realsys.dispatch.broadcast_tree import BroadcastTree
from realsys.dispatch.server_pool import ServerPool
from realsys.peer_calls import Mailbox, MailboxReply, Peer
from realsys.protocol import ProbeMismatch, Version, VersionReplaced
from realsys.weights.version import Key


class UpdateCoordinator:
    """With `by_file`, servers on the host that has all shards read them there. The others fetch through a tree."""

    _load: EncodedCall  # the command to load the target version, encoded once for all servers

    def __init__(self, server_pool: ServerPool, mail: Mailbox, by_file: bool) -> None:
        self._server_pool, self._mail, self._by_file = server_pool, mail, by_file
        self._target: Version | None = None
        self._hosts: set[str] = set()  # of the target's shards
        # By the version that the servers hold, since only those that hold the same one need the same deltas.
        self._trees = collections.defaultdict[Key | None, BroadcastTree](BroadcastTree)
        self._overtaken: list[Peer] = []  # servers whose version was overwritten; they wait for the next target
        self.failure: str | None = None  # why the run can't go on

    def set_target(self, version: Version) -> None:
        self._server_pool.set_target(version)
        if (target := self._server_pool.target) and target is not self._target:
            self._target, self._load = target, EncodedCall("load", {"version": target})
            self._hosts = {_host(shard["source"]) for shard in target["shards"]}
            self._trees.clear()
            while self._overtaken:
                self._server_pool.refused(self._overtaken.pop())

    def send_loads(self) -> None:
        members = self._server_pool.members
        for server in self._server_pool.next_loads():
            load, member = self._load, members[server]
            all_by_file = self._by_file and self._hosts == {_host(server.commands)}
            if self._target and member.relay and len(members) > 1 and not all_by_file:
                relays = [members[each].relay for each in self._trees[member.holds].route(server) if each in members]
                load = EncodedCall("load", {"version": {**self._target, "relays": relays}})
            self._mail.send(server, load, self._loaded, server)

    def _loaded(self, reply: MailboxReply, server: Peer) -> None:
        if (error := reply.error) is None:
            self._server_pool.loaded(server, reply.result)
        elif not isinstance(error, RemoteError):
            self._server_pool.remove(server)
        elif is_error(error, VersionReplaced) and self._server_pool.loads_target(server):
            self._overtaken.append(server)  # retrying would use up its refusals before the next version is announced
        else:
            self._server_pool.refused(server)
            if is_error(error, ProbeMismatch) or self._server_pool.all_refuse:
                self.failure = f"{server.name}: {error.message}\n{error.traceback}".rstrip()
            else:
                print(error)


def _host(endpoint: str) -> str:
    return endpoint.rpartition(":")[0]
