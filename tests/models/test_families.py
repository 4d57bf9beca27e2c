"""Each family of models, through sampling, training, a weight update and saving, against plain transformers."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

from realsys.models.loading import load_model
from realsys.rollout.episode import Episode, Sample
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from realsys.training.checkpoint import save_tensors
from support.families import FAMILIES, load_plainly, make_family
from support.tiny import WORDS, make_tokenizer, plain_logprobs
from support.training import BUDGET, DEVICE, TEMPERATURE, make_trainer, step

rng = random.Random(0)
SHORT, LONG, OTHER = (rng.choices(range(2, len(WORDS)), k=length) for length in (1, 29, 14))
GROUPS = [(LONG, [21, 22, 1]), (SHORT, [19, 3]), (OTHER, [5, 8])]  # a prompt, and the lengths of its answers


def sample(engine, groups):
    sequences = [
        [Sequence(prompt, length, temperature=TEMPERATURE, seed=length) for length in lengths]
        for prompt, lengths in groups
    ]
    for group in sequences:
        for sequence in group:
            engine.submit(sequence)
    while engine.busy:
        engine.step()
    return sequences


def reference_logprobs(model, sequence):
    expected = plain_logprobs(model, sequence.prompt, sequence.output, TEMPERATURE)
    assert sequence.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    return expected


def shapes(folder):
    return {name: each.shape for path in folder.glob("model*.safetensors") for name, each in load_file(path).items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_samples_trains_updates_and_saves_as_transformers_would(tmp_path, name):
    source, saved, original = tmp_path / "source", tmp_path / "saved", make_family(name)
    original.save_pretrained(source)
    make_tokenizer().save_pretrained(source)
    engine = Engine(load_model(str(source), torch.float32, DEVICE), kv_cache_tokens=112)
    trainer = make_trainer(source, algorithm="dr_grpo", micro_batch_tokens=70)
    assert engine.batched == trainer.policy.packs_prompts == FAMILIES[name].batched

    # Sampling: mixed lengths, groups that share a prompt, prompts in several chunks, and too little cache for all.
    engine.prefill_tokens = 20
    groups = sample(engine, GROUPS)
    assert engine.preempted or not engine.batched
    episodes, objective = [], 0
    for group in groups:
        episodes.append([])
        for reward, each in enumerate(group):
            objective += (reward - (len(group) - 1) / 2) * reference_logprobs(original, each).sum()
            trained = Sample(each.prompt, each.output, [1] * len(each.output), each.logprobs, each.versions, "length")
            episodes[-1].append(Episode([trained], reward))

    # Training: with no staleness, the gradient is that of the log-probabilities weighted by their advantages.
    metrics = step(trainer, episodes)
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-4
    (-objective / (sum(map(len, groups)) * BUDGET)).backward()
    expected = {key: each.grad for key, each in original.named_parameters() if each.grad is not None}
    largest = max(each.norm() for each in expected.values())
    for key, grad in expected.items():
        assert (trainer.policy.trained[key].grad.cpu() - grad).norm() <= 1e-3 * grad.norm() + 1e-6 * largest, key

    # Saving: the original's class loads it, and it has the original's tensors.
    saved.mkdir()
    save_tensors(trainer, make_tokenizer(), str(source), saved)
    final = load_plainly(saved, type(original))
    assert shapes(saved) == shapes(source)
    assert json.loads((saved / "config.json").read_text())["architectures"] == [type(original).__name__]

    # The update: nothing that the old weights computed for these prompts is used again.
    engine.swap({key: each.detach().clone() for key, each in trainer.policy.weights.items()}, 1)
    with torch.no_grad():
        for group in sample(engine, [(LONG, [3]), (OTHER, [2])]):
            new = reference_logprobs(final, group[0])
            assert (new - plain_logprobs(original, group[0].prompt, group[0].output, TEMPERATURE)).abs().max() > 1e-2
        ids = OTHER + SHORT
        probed = plain_logprobs(final, ids[:1], ids[1:]).tolist()
    assert engine.probe(ids) == pytest.approx(probed, abs=1e-4)
    assert trainer.policy.score(ids) == pytest.approx(probed, abs=1e-4)
