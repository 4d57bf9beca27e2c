"""The experts that the server chose during an episode, matched to its samples for routing replay."""

from typing import NamedTuple


class _Record(NamedTuple):
    ids: list[int]  # a request's prompt and its answer
    images: list[str]
    rows: list[bytes]  # the routing of each token but the last, which was never computed


class RoutingLog:
    """A workflow may join, cut or mask responses, so a sample is matched by its ids and images."""

    def __init__(self) -> None:
        self._records: list[_Record] = []

    def inherited(self, prompt: list[int], images: list[str]) -> list[bytes]:
        """The routing of the earlier turns that `prompt` continues, which the server need not send again.

        Those turns were sampled with this routing, even if newer weights now compute them with another.
        """
        return max((record.rows for record in self._records if _continues(prompt, images, record)), key=len, default=[])

    def add(self, ids: list[int], images: list[str], rows: list[bytes]) -> None:
        if rows:  # records that the new one begins with are dropped, so that memory is linear in the turns
            self._records = [
                old for old in self._records if not (_continues(ids, images, old) and _begins(rows, old.rows))
            ]
            self._records.append(_Record(ids, images, rows))

    def of_sample(self, ids: list[int], images: list[str]) -> list[bytes]:
        """The routing of as many of the first tokens as some request had too. The trainer routes the rest itself."""
        shared = ((_common(ids, record.ids), record) for record in self._records if _same_images(images, record))
        length, record = max(shared, key=lambda pair: (pair[0], -len(pair[1].ids)), default=(0, None))
        return record.rows[: min(length, len(ids) - 1)] if record else []


def _continues(ids: list[int], images: list[str], record: _Record) -> bool:
    return _begins(ids, record.ids) and _begins(images, record.images)


def _same_images(images: list[str], record: _Record) -> bool:
    """As far as both go: a later turn may have added some."""
    return _begins(images, record.images) or _begins(record.images, images)


def _begins(whole: list, start: list) -> bool:
    return whole[: len(start)] == start


def _common(a: list[int], b: list[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
