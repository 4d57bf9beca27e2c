import collections
import random

import pytest
import torch

from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from support.tiny import ARCHITECTURES, WORDS, make_model, plain_logprobs


def run(engine, *sequences):
    for sequence in sequences:
        engine.submit(sequence)
    while engine.busy:
        engine.step()
    return sequences


def weights_of(model):
    return {name: value.detach() for name, value in model.named_parameters()}


def gap(model, sequence, part=slice(None)):
    with torch.no_grad():
        expected = plain_logprobs(model, sequence.prompt, sequence.output, sequence.temperature or 1.0)
    return (expected - torch.tensor(sequence.logprobs))[part].abs().max()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_equal_plain_transformers_whatever_else_is_in_the_batch(architecture):
    engine, rng = Engine(make_model(architecture), kv_cache_tokens=512), random.Random(0)
    assert engine.batched == (architecture != "plain")
    prompts = [rng.choices(range(len(WORDS)), k=length) for length in (1, 3, 15, 16, 17, 32, 70)]
    sequences = [
        Sequence(rng.choice(prompts), rng.randint(1, 40), rng.choice([0, 0.6, 1]), rng.choice([0.8, 1]), seed=seed)
        for seed in range(24)
    ]
    for sequence in sequences:  # they join and leave at different times, and wait for room
        engine.submit(sequence)
        engine.step()
    run(engine)
    reference = make_model(architecture)
    for sequence in sequences:
        assert (len(sequence.output), sequence.finish) == (sequence.max_new_tokens, "length")
        assert gap(reference, sequence) < 1e-4


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_when_continued():
    engine = Engine(make_model())
    (alone,) = run(engine, Sequence([5, 6], 20, seed=7))
    crowded, *others = run(engine, *(Sequence([5, 6], 20, seed=seed) for seed in range(7, 20)))
    (continued,) = run(engine, Sequence([5, 6, *alone.output[:9]], 11, seed=7))
    assert alone.output == crowded.output == alone.output[:9] + continued.output
    assert all(other.output != alone.output for other in others)


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (3, 1.0), (None, 0.6)])
def test_tokens_are_drawn_as_often_as_they_are_likely(top_k, top_p):
    with torch.no_grad():
        expected = (make_model()(torch.tensor([[5, 6]])).logits[0, -1] / 0.8).softmax(-1)
    ranked = expected.sort(descending=True)
    kept = top_k or int((ranked.values.cumsum(0) < top_p).sum()) + 1
    expected[ranked.indices[kept:]] = 0
    drawn = run(Engine(make_model()), *(Sequence([5, 6], 1, 0.8, top_p, top_k, seed=seed) for seed in range(4000)))
    counts = collections.Counter(sequence.output[0] for sequence in drawn)
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 4000 - share) for token, share in enumerate(expected / expected.sum())) < 0.025


def test_a_group_is_prefilled_once():
    group = run(Engine(make_model()), *(Sequence(list(range(20)), 4) for _ in range(8)))
    assert [sequence.cached_tokens for sequence in group] == [0] + [20] * 7


@pytest.mark.parametrize("recompute", [False, True])
def test_new_weights_lose_no_request_and_stamp_the_later_tokens(recompute):
    engine, old, new = Engine(make_model(), recompute_kv=recompute), make_model(), make_model(seed=1)
    engine.submit(sequence := Sequence(list(range(20)), 12))
    for _ in range(5):
        engine.step()
    engine.swap(weights_of(new), 1)
    (later,) = run(engine, Sequence(list(range(20)), 4))
    assert sequence.versions == [0] * 5 + [1] * 7
    assert gap(old, sequence, slice(5)) < 1e-4
    assert (gap(new, sequence, slice(5, None)) < 1e-4) == recompute
    assert gap(new, later) < 1e-4  # the update flushed the cached prompt


def test_a_stop_token_ends_a_sequence_and_is_kept():
    engine = Engine(make_model())
    (free,) = run(engine, Sequence([5], 20, seed=1))
    (stopped,) = run(engine, Sequence([5], 20, seed=1, stop_ids=frozenset(free.output[4:5])))
    assert (stopped.output, stopped.finish) == (free.output[: free.output.index(free.output[4]) + 1], "stop")


def test_cancelled_sequences_free_their_blocks():
    engine = Engine(make_model(), kv_cache_tokens=128)
    for length in range(1, 30):
        engine.submit(sequence := Sequence([5] * length, 90))
        engine.step()
        sequence.cancelled = True
    (whole,) = run(engine, Sequence([6] * 28, 100))
    assert len(whole.output) == 100


@pytest.mark.parametrize("seed", range(4))
def test_preemption_and_chunks_change_no_token_and_lose_no_page(seed):
    rng, tight = random.Random(seed), Engine(make_model(), kv_cache_tokens=128)
    tight.prefill_tokens = rng.choice([3, 16, 29])
    prompts = [rng.choices(range(len(WORDS)), k=rng.randint(1, 50)) for _ in range(3)]
    asked = [(rng.choice(prompts), rng.randint(20, 60), number) for number in range(8)]
    roomy, squeezed = (
        run(engine, *(Sequence(prompt, count, seed=number) for prompt, count, number in asked))
        for engine in (Engine(make_model()), tight)
    )
    assert tight.preempted and [each.output for each in squeezed] == [each.output for each in roomy]
    tight.forget_prompts()
    assert tight._runner.cache.free == 9


def test_a_long_prompt_does_not_hold_up_those_that_decode():
    engine = Engine(make_model())
    engine.prefill_tokens = 10
    for sequence in (decoding := Sequence([5], 30), long := Sequence([6] * 100, 1)):
        engine.submit(sequence)
    while not long.finish:
        engine.step()
    assert len(decoding.output) == 11


def test_an_update_during_a_prefill_restarts_it():
    engine, new = Engine(make_model()), make_model(seed=1)
    engine.prefill_tokens = 20
    engine.submit(sequence := Sequence(list(range(30)), 4))
    engine.step()
    engine.swap(weights_of(new), 1)
    run(engine)
    assert sequence.versions == [1] * 4 and gap(new, sequence) < 1e-4


def test_draining_finishes_preempted_sequences_and_admits_no_new_ones():
    engine = Engine(make_model(), kv_cache_tokens=128)
    for sequence in (begun := [Sequence([5], 90, seed=seed) for seed in range(3)]):
        engine.submit(sequence)
    engine.step()
    engine.paused = "draining"
    (held,) = run(engine, Sequence([6], 1))
    assert engine.preempted and engine.drained and all(each.finish for each in begun) and not held.output


def test_a_prepared_version_changes_nothing_until_the_swap_even_across_a_sleep():
    engine, old, new = Engine(make_model()), make_model(), make_model(seed=1)
    prepared = engine.prepare(weights_of(new))
    assert gap(old, *run(engine, Sequence([5], 8))) < 1e-4
    engine.sleep(["weights"])
    engine.swap(prepared, 1)
    engine.wake(["weights"])
    assert gap(new, *run(engine, Sequence([5], 8))) < 1e-4
