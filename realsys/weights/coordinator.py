"""The manager's part in a weight update: it tells servers to load the target version, and records the results."""

from realsys.control.client import EncodedCall
from realsys.control.errors import RemoteError, is_error
from realsys.dispatch.broadcast_tree import BroadcastTree
from realsys.dispatch.server_pool import ServerPool
from realsys.protocol import Mailbox, MailboxReply, Peer, ProbeMismatch, Version, VersionReplaced


class UpdateCoordinator:
    """With `by_file`, servers on the trainer's host fetch all at once. Remote ones fetch through a fan-out tree."""

    _load: EncodedCall  # the command to load the target version, encoded once for all servers

    def __init__(self, server_pool: ServerPool, mail: Mailbox, by_file: bool) -> None:
        self._server_pool, self._mail, self._by_file = server_pool, mail, by_file
        self._trees: list[BroadcastTree] = []  # the last is for the target version
        self._overtaken: list[Peer] = []  # servers whose version was overwritten; they wait for the next target
        self.failure: str | None = None  # why the run can't go on

    def set_target(self, version: Version) -> None:
        self._server_pool.set_target(version)
        if (target := self._server_pool.target) and not (self._trees and self._trees[-1].version is target):
            self._load = EncodedCall("load", {"version": target})
            self._trees = [*(tree for tree in self._trees if tree.waiting), BroadcastTree(target)]
            while self._overtaken:
                self._server_pool.refused(self._overtaken.pop())

    def send_loads(self) -> None:
        members = self._server_pool.members
        for server in self._server_pool.next_loads():
            local = _host(server.commands) == _host(self._trees[-1].version["source"])
            if (local and self._by_file) or not members[server].relay:
                self._mail.send(server, self._load, self._loaded, server)
            else:
                self._trees[-1].waiting.append(server)
        for tree in self._trees:
            for server, sender in tree.ready(members):
                version = {**tree.version, "relay": members[sender].relay} if sender else tree.version
                self._mail.send(server, EncodedCall("load", {"version": version}), self._fetched, server, tree, sender)

    def _fetched(self, reply: MailboxReply, server: Peer, tree: BroadcastTree, sender: Peer | None) -> None:
        tree.ended(server, sender, reply.error is None)
        self._loaded(reply, server)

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
