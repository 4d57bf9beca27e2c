"""The workflow of `sft`: a row's own answer becomes the episode, and nothing is generated."""

import asyncio

from realsys.data.dataset import Row
from realsys.data.demonstrations import Demonstrations, MaskedIds
from realsys.rollout.episode import Episode, Sample, WorkflowEngine


class Demonstration:
    def __init__(self, rows: Demonstrations) -> None:
        self._rows = rows

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        encode = self._rows.encode  # processing images takes long enough to hold up the worker's other calls
        sequences = await asyncio.to_thread(encode, data) if self._rows.prompts.reader else encode(data)
        return Episode([self._sample(each) for each in sequences])

    def _sample(self, sequence: MaskedIds) -> Sample:
        """No version sampled these tokens, so they have the version -1 and no log-probabilities."""
        start = sequence.loss_mask.index(1)
        ids, mask = sequence.ids[start:], sequence.loss_mask[start:]
        text = self._rows.prompts.template.written(ids)
        return Sample(sequence.ids[:start], ids, mask, [0.0] * len(ids), [-1] * len(ids), "stop", text, sequence.images)
