"""The start-up trial of CUDA graphs, on the model that will be served."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from realsys.models.cuda.graphs import Graphs
from realsys.models.loading import vocabulary_size
from realsys.models.trial import check_close, passes_trial
from realsys.serving.engine.graph_passes import GraphPasses
from realsys.serving.engine.model_version import ModelVersion
from realsys.serving.engine.runners import PagedRunner
from realsys.serving.engine.sampler import Sampler
from realsys.serving.engine.sequence import Sequence


def enable_graphs(
    graphs: Graphs, passes: GraphPasses, runner: PagedRunner, sampler: Sampler, model_version: ModelVersion
) -> None:
    """Enable CUDA graphs if a replay on new inputs matches the same forward pass and sampling without a graph."""
    vocabulary = vocabulary_size(model_version.model)

    def hidden_states(seed: int) -> Tensor:
        return runner.probe(model_version, [(seed + 13 * i) % vocabulary for i in range(24)])

    def top_logprobs(states: Tensor) -> Tensor:
        sequence = Sequence([0], 1, temperature=0.7, repetition_penalty=1.2, top_logprobs=8, seed=0, slot=0)
        sampler.add(sequence)
        return torch.tensor(sampler.sample(states[-1:], model_version.logits, [sequence])().top["logprob"].tolist())

    def trial() -> None:
        top_logprobs(hidden_states(1))  # the first call runs other trials, which sync with the host
        # A model that syncs with the host can't be captured, and a failed capture can leave torch unusable.
        with _forbid_host_sync():
            expected = hidden_states(2)
        expected_logprobs = top_logprobs(expected)
        graphs.enabled = True
        sampler.capture_largest(expected[:1], model_version.logits)
        passes.capture_largest(model_version)
        top_logprobs(hidden_states(1))
        tolerance = 1e-4 if expected.dtype is torch.float32 else 0.05  # padding changes the matmuls' shapes
        check_close(hidden_states(2), expected, tolerance)
        check_close(top_logprobs(expected), expected_logprobs, tolerance)

    if not passes_trial("decoding with CUDA graphs", "each kernel is launched by itself", trial):
        graphs.enabled = False
        graphs.clear()


@contextlib.contextmanager
def _forbid_host_sync() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
