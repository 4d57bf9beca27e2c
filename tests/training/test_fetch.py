"""A group's images reach the trainer one by one, so that no message grows with the group."""

from concurrent.futures import Future
from types import SimpleNamespace

import realsys
from realsys.control import wire
from realsys.peer_calls import Peer
from realsys.rollout.episode import Episode, Sample
from realsys.rollout.group import Group
from realsys.training.fetch import fetch_groups


def test_a_group_whose_images_exceed_a_message_arrives_whole(monkeypatch):
    def episode(*images):
        return Episode([Sample([1], [2], [1], [-1.0], [0], "stop", "", list(images))], 1.0)

    def call(self, panel, command, **arguments):
        if arguments == {"lease": "dropped", "number": 0}:
            del worker.groups["dropped"]
        reply = Future()
        try:
            getattr(realsys.load_worker("rollout_worker"), command)(worker, **arguments).send(None)
        except StopIteration as end:
            wire.encode(b"", end.value)  # raises past the limit
            reply.set_result(end.value)
        return reply

    shared, *own = (letter * 3000 for letter in "abc")
    episodes, done = [episode(shared, own[0]), episode(shared, own[1], shared), episode()], Future()
    done.set_result(Group(episodes, []))
    worker = SimpleNamespace(groups={"kept": done, "dropped": done})
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 4000)
    monkeypatch.setattr(Peer, "call", call)
    leases = [
        {"id": name, "source": "train", "worker": [""] * len(Peer._fields)} for name in ("kept", "dropped", "unknown")
    ]
    assert fetch_groups(None, leases) == [episodes, None, None]
