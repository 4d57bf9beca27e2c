"""Saves what a step was trained on, within `rollout.max_saved_bytes`. Each rank encodes the groups that it fetched."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

from realsys.config import RunConfig
from realsys.distributed import SINGLE_PROCESS, ProcessGroup
from realsys.protocol import Batch, BatchGroup
from realsys.rollout.episode import Episode, distinct_images, to_plain
from realsys.runs.folder.history import History
from realsys.runs.folder.saved_steps import (
    SavedGroup,
    StepHeader,
    encode_header,
    encode_lines,
    encode_rest,
    with_advantage,
)

T = TypeVar("T")


class EncodedStep(NamedTuple):
    """Only rank 0 gets the lines and the groups."""

    lines: list[str]  # of as many whole groups as fit
    batch: list[bytes] | None  # None unless everything fits
    needed_bytes: int  # for everything; an estimate if that does not fit


class StepSaver:
    """Encodes this rank's `groups` before the step, since a user's advantage may change the episodes that it is given.

    They are keyed by their position in `leases`. Encoding stops once it is over the limit, and the lines have
    precedence, since they are of use by themselves.
    """

    def __init__(
        self, leases: list[BatchGroup], groups: dict[int, list[Episode]], max_bytes: int, extras: Collection[str] = ()
    ) -> None:
        self._groups, self._max_bytes = groups, max_bytes
        self._samples: dict[int, list[list[str]]] = {}  # for each group, each episode's lines
        self._rests: dict[int, bytes] = {}
        line_bytes = rest_bytes = 0
        for index, episodes in groups.items():
            if line_bytes > max_bytes:
                break
            group = _as_saved(episodes, extras)
            if line_bytes + rest_bytes <= max_bytes:
                self._rests[index] = encode_rest(leases[index], group)
                rest_bytes += len(self._rests[index])
            self._samples[index] = encode_lines(leases[index], group)
            line_bytes += sum(len(line) for lines in self._samples[index] for line in lines)

    def save(self, run: RunConfig, batch: Batch, process_group: ProcessGroup) -> dict[str, float]:
        """All ranks call this after the step. Returns a metric if the step did not fit."""
        resolved = {
            "dtype": run.dtype,
            "seed": run.seed,
            "trainer.micro_batch_tokens": run.trainer.micro_batch_tokens,
            "trainer.trunk_tokens": run.trainer.trunk_tokens,
            "trainer.activation_checkpointing": run.trainer.activation_checkpointing,
            "workers.model_worker.count": process_group.size,
        }
        encoded = self.gather({"batch": batch, "resolved": resolved}, process_group)
        if process_group.rank == 0:
            history = History(run.run_dir)
            history.save_failures(batch["step"], batch.get("failures", []))
            history.save_rollouts(batch["step"], encoded.lines, encoded.batch)
        return {} if encoded.batch else {"rollouts/needed_bytes": encoded.needed_bytes}

    def gather(self, header: StepHeader, process_group: ProcessGroup = SINGLE_PROCESS) -> EncodedStep:
        """The ranks exchange sizes first, and send only what fits."""
        lines = {index: self._lines(index) for index in self._samples}
        sizes = {index: sum(map(len, texts)) for index, texts in lines.items()}
        start = encode_header(header) if process_group.rank == 0 else b""
        own = len(start) + self._for_all(sizes.values()) + self._for_all(list(map(len, self._rests.values())))
        by_rank = process_group.all_gather([own, sizes])
        needed, room = sum(total for total, _ in by_rank), self._max_bytes
        for index, size in sorted(each for _, of_rank in by_rank for each in of_rank.items()):
            if (room := room - size) < 0:
                lines.pop(index, None)
        kept = [line for texts in _in_order(process_group.gather(lines)) for line in texts]
        batch = [start, *_in_order(process_group.gather(self._rests))] if needed <= self._max_bytes else None
        return EncodedStep(kept, batch, needed)

    def _lines(self, index: int) -> list[str]:
        pairs = zip(self._groups[index], self._samples[index], strict=True)
        return [with_advantage(line, episode.advantage) for episode, lines in pairs for line in lines]

    def _for_all(self, sizes: Collection[int]) -> int:
        """The bytes of all of this rank's groups, going by those that were encoded."""
        return math.ceil(sum(sizes) * len(self._groups) / max(1, len(sizes)))


def _as_saved(episodes: Sequence[Episode], extras: Collection[str]) -> SavedGroup:
    images = distinct_images(episodes)
    plain = [to_plain(episode, images, extras) for episode in episodes]
    for episode, saved in zip(episodes, plain, strict=True):
        for sample, fields in zip(episode.samples, saved["samples"], strict=True):
            fields["routing"] = sample.routing
    return SavedGroup(plain, images)


def _in_order(by_rank: list[dict[int, T]]) -> list[T]:
    merged = {index: value for of_rank in by_rank for index, value in of_rank.items()}
    return [merged[index] for index in sorted(merged)]
