"""The manager's part in an update: it has servers load the fleet's target, and tells the fleet what came of that."""

from realsys.control.client import Message
from realsys.control.errors import RemoteError, is_error
from realsys.dispatch.broadcast_tree import BroadcastTree
from realsys.dispatch.server_pool import ServerPool
from realsys.protocol import Mailbox, MailboxReply, Peer, ProbeMismatch, Version, VersionReplaced


class UpdateCoordinator:
    """With `by_file`, servers on the trainer's host fetch all at once. Remote ones fetch through a fan-out tree."""

    _load: Message  # of the fleet's target, encoded once for all servers

    def __init__(self, server_pool: ServerPool, mail: Mailbox, by_file: bool) -> None:
        self._server_pool, self._mail, self._by_file = server_pool, mail, by_file
        self._feeds: list[BroadcastTree] = []  # the last is of the fleet's target
        self._overtaken: list[Peer] = []  # whose version the trainer has replaced. They wait for the next target
        self.failure: str | None = None  # why the run can't go on

    def aim(self, version: Version) -> None:
        self._server_pool.aim(version)
        if (target := self._server_pool.target) and not (self._feeds and self._feeds[-1].version is target):
            self._load = Message("load", {"version": target})
            self._feeds = [*(feed for feed in self._feeds if feed.waiting), BroadcastTree(target)]
            while self._overtaken:
                self._server_pool.refused(self._overtaken.pop())

    def send_loads(self) -> None:
        members = self._server_pool.members
        for server in self._server_pool.next_loads():
            near = _host(server.commands) == _host(self._feeds[-1].version["source"])
            if (near and self._by_file) or not members[server].relay:
                self._mail.send(server, self._load, self._loaded, server)
            else:
                self._feeds[-1].waiting.append(server)
        for feed in self._feeds:
            for server, feeder in feed.ready(members):
                version = {**feed.version, "relay": members[feeder].relay} if feeder else feed.version
                self._mail.send(server, Message("load", {"version": version}), self._fed, server, feed, feeder)

    def _fed(self, reply: MailboxReply, server: Peer, feed: BroadcastTree, feeder: Peer | None) -> None:
        feed.ended(server, feeder, reply.error is None)
        self._loaded(reply, server)

    def _loaded(self, reply: MailboxReply, server: Peer) -> None:
        if (error := reply.error) is None:
            self._server_pool.loaded(server, reply.result)
        elif not isinstance(error, RemoteError):
            self._server_pool.remove(server)
        elif is_error(error, VersionReplaced) and self._server_pool.loads_target(server):
            self._overtaken.append(server)  # retries would use up its refusals before the next version is announced
        else:
            self._server_pool.refused(server)
            if is_error(error, ProbeMismatch) or self._server_pool.all_refuse:
                self.failure = f"{server.name}: {error.message}\n{error.traceback}".rstrip()
            else:
                print(error)


def _host(endpoint: str) -> str:
    return endpoint.rpartition(":")[0]
