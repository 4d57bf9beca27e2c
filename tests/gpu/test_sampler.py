"""The batched sampler, on a CPU and on a GPU, against one row at a time in float64."""

import collections
import contextlib
import random

import numpy as np
import pytest
import torch

from realsys.models.cuda.graphs import Graphs
from realsys.serving.engine.draws import mixed_seed, uniform
from realsys.serving.engine.sampler import Sampler
from realsys.serving.engine.sequence import Sequence
from support.simulated_cuda import real_or_simulated

SIZE = 3001
CHOICES = {
    "temperature": [0, 0.7, 1, 1],
    "top_k": [None, None, 5, 1500],
    "top_p": [1, 1, 0.3, 0.99],
    "min_p": [0, 0, 0.05],
    "repetition_penalty": [1, 1.5],
    "frequency_penalty": [0, 0.8],
    "presence_penalty": [0, -0.6],
    "logit_bias": [{}, {5: 6.0, 3000: -2.0}],
    "min_new_tokens": [0, 4],
    "top_logprobs": [0, 3],
}


class EveryThird:
    complete = False

    def allowed_bits(self, vocabulary):
        return np.packbits(np.arange(vocabulary) % 3 == 0, bitorder="little")


def reference(logits, sequence):
    """The token, and the log-probabilities of all tokens."""
    logits = logits.double()
    for token in {*sequence.prompt, *sequence.output}:
        logits[token] *= sequence.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in collections.Counter(sequence.output).items():
        logits[token] -= sequence.frequency_penalty * count + sequence.presence_penalty
    for token, bias in sequence.logit_bias.items():
        logits[token] += bias
    if sequence.guide:
        logits[torch.arange(SIZE) % 3 > 0] = -torch.inf
    if len(sequence.output) < sequence.min_new_tokens:
        logits[list(sequence.stop_ids)] = -torch.inf
    logprobs = (logits / (sequence.temperature or 1)).log_softmax(-1)
    if not sequence.temperature:
        return int(logprobs.argmax()), logprobs
    ranked, order = logprobs.exp().sort(descending=True)
    ranked = ranked[: sequence.top_k]
    kept = int((ranked.cumsum(0)[:-1] < sequence.top_p * ranked.sum()).sum()) + 1
    kept = min(kept, int((ranked >= sequence.min_p * ranked[0]).sum()))
    sums = torch.zeros(SIZE).double().scatter(0, order[:kept], ranked[:kept]).cumsum(0)
    draw = uniform(np.array([mixed_seed(sequence.seed)], np.uint64), np.array([sequence.length], np.uint64))
    return int((sums <= draw.item() * sums[-1]).sum()), logprobs


@pytest.mark.parametrize("where", ["cpu", "gpu", "graph"])
def test_each_row_of_a_mixed_batch_gets_what_its_own_settings_give(where):
    rng, logits = random.Random(0), 3 * torch.randn(60, SIZE, generator=torch.Generator().manual_seed(0))
    logits[:, 500:1100] = -torch.inf
    sequences = []
    for slot, best in enumerate(logits.topk(4).indices.tolist()):
        settings = {name: rng.choice(values) for name, values in CHOICES.items()}
        settings |= {"guide": rng.choice([None, None, EveryThird()]), "stop_ids": frozenset(best[3:])}
        sequences.append(Sequence(best[:1], 9, seed=slot - 30, output=best[1:3], slot=slot, **settings))
    with contextlib.nullcontext(torch.device("cpu")) if where == "cpu" else real_or_simulated() as device:
        graphs = Graphs(device)
        graphs.enabled, sampler = where == "graph", Sampler(60, SIZE, graphs)
        for sequence in sequences:
            sampler.add(sequence)
        for _ in range(4):  # the penalties follow what is drawn, in batches whose members and order change
            batch = rng.sample(sequences, rng.randint(50, 55))
            drawn = sampler.sample(logits[[each.slot for each in batch]].to(device), torch.clone, batch)()
            for row, sequence in enumerate(batch):
                token, logprobs = reference(logits[sequence.slot], sequence)
                assert drawn.tokens[row] == token and abs(drawn.logprobs[row] - logprobs[token]) < 1e-4
                assert drawn.top["token"][row].tolist() == logprobs.topk(3).indices.tolist()
                assert drawn.top["logprob"][row].tolist() == pytest.approx(logprobs.topk(3).values.tolist(), abs=1e-4)
                sequence.output.append(token)


def test_a_seed_draws_the_numbers_that_it_always_has():
    """A resumed run, and a request that moves to another server, rely on it."""
    seeds = np.array([mixed_seed(seed) for seed in (0, 7, -3, 1 << 70)], np.uint64)
    assert (uniform(seeds, np.array([0, 1, 99, 5], np.uint64)) * (1 << 24)).tolist() == [
        14819496,
        12383163,
        9801825,
        5491615,
    ]
