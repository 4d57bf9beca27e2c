"""Fetching a step's groups from the rollout workers that hold them."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from realsys.control.errors import WorkerDied
from realsys.control.panel import Panel
from realsys.peer_calls import Peer
from realsys.protocol import BatchGroup
from realsys.rollout.episode import Episode, from_plain


def fetch_groups(
    panel: Panel, leases: list[BatchGroup], routed: bool = False, extras: Sequence[str] = ()
) -> list[list[Episode] | None]:
    """None for a group that its worker has lost. Each image of a group comes once, in a message of its own.

    With `routed`, so does each sample's routing. `extras` is as in `to_plain`.
    """

    def ask(lease: BatchGroup, command: str, **arguments: Any) -> Future[Any]:
        return Peer(*lease["worker"]).call(panel, command, lease=lease["id"], **arguments)

    groups: list[list[Episode] | None] = []
    for lease, reply in [(lease, ask(lease, "episodes", extras=list(extras))) for lease in leases]:
        plain = _unless_died(reply)
        numbers = {number for episode in plain or () for sample in episode["samples"] for number in sample["images"]}
        images = list(map(_unless_died, [ask(lease, "image", number=number) for number in sorted(numbers)]))
        groups.append(None if plain is None or None in images else [from_plain(each, images) for each in plain])
        for episode in groups[-1] or ():
            episode.source = lease["source"]
    if routed:
        pairs = zip(leases, groups, strict=True)
        return [group if group and _add_routing(panel, lease, group) else None for lease, group in pairs]
    return groups


def _add_routing(panel: Panel, lease: BatchGroup, group: list[Episode]) -> bool:
    """Give the group's samples their routing. Returns False if its rollout worker has died, or has dropped it."""
    replies = [
        (sample, Peer(*lease["worker"]).call(panel, "routing", lease=lease["id"], episode=number, sample=index))
        for number, episode in enumerate(group)
        for index, sample in enumerate(episode.samples)
    ]
    for sample, reply in replies:
        if (rows := _unless_died(reply)) is None:
            return False
        sample.routing = rows
    return True


def _unless_died(reply: Future[Any]) -> Any:
    return None if isinstance(reply.exception(), WorkerDied) else reply.result()
