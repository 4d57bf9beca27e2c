"""Images in the sampler and in the trainer, against one pass of plain transformers."""

import pytest
import torch

from realsys.errors import ConfigError
from realsys.models.attention import PlainPath
from realsys.models.loading import load_model
from realsys.models.vision import ImageReader
from realsys.rollout.episode import Episode, Sample
from realsys.serving.engine import Engine, scheduler
from realsys.serving.engine.kv_cache import BLOCK
from realsys.serving.engine.sequence import Sequence
from realsys.training import network
from support.training import DEVICE, TEMPERATURE, generate, make_engine, make_trainer, step
from support.vlms import IMAGE, VLMS, in_base64, make_vlm, picture, reference_logprobs, save_vlm

WIDE, TALL, SMALL, OTHER = picture(48, 24), picture(24, 40, 1), picture(16, 16, 2), picture(48, 24, 3)
PROMPTS = [("Compare these two: @ and\n@?", [WIDE, TALL]), ("Compare these two: @ and\n@?", [OTHER, TALL])]
PROMPTS += [("@Name it.", [SMALL]), ("Only text.", [])]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    class Folders(dict):
        def __missing__(self, name):
            return self.setdefault(name, save_vlm(tmp_path_factory.mktemp(name), name))

    return Folders()


def read(reader, name, text, pictures):
    if not pictures:
        return reader.processor.tokenizer.encode(text), None
    return reader.read(text.replace("@", VLMS[name].mark), list(map(in_base64, pictures)))


def run(engine, sequences):
    for sequence in sequences:
        engine.submit(sequence)
    while engine.busy:
        engine.step()


def two_turns(engine, reader, name):
    """For each prompt, two samples with their pictures. Each has an answer, a tool's picture and a second answer."""

    firsts, seconds, found = [], [], []
    for text, pictures in PROMPTS:
        ids, images = read(reader, name, text, pictures)
        firsts += [(Sequence(ids, 4, TEMPERATURE, seed=len(firsts) + n, images=images), pictures) for n in range(2)]
    run(engine, [sequence for sequence, _ in firsts])
    for number, (first, pictures) in enumerate(firsts):
        shown = [SMALL, TALL][number % 2]
        bridge = [20, IMAGE, 21, *read(reader, name, "t:@a:", [shown])[0]]  # as if the model had sampled an image token
        ids, images = reader.read(first.prompt + first.output + bridge, [*map(in_base64, [*pictures, shown])])
        seconds.append(second := Sequence(ids, 3, TEMPERATURE, seed=number, images=images))
        found.append((first, bridge, second, [*pictures, shown]))
    run(engine, seconds)
    samples = []
    for first, bridge, second, pictures in found:
        output, mask = first.output + bridge + second.output, [1] * 4 + [0] * len(bridge) + [1] * 3
        logprobs, images = first.logprobs + [0.0] * len(bridge) + second.logprobs, list(map(in_base64, pictures))
        samples.append((Sample(first.prompt, output, mask, logprobs, [0] * len(mask), "stop", "", images), pictures))
    return samples, seconds


def reference(model, reader, sample, pictures):
    ids, first = sample.prompt_ids + sample.output_ids, len(sample.prompt_ids)
    sampled = [*range(first, first + 6), *range(len(ids) - 3, len(ids))]
    logprobs = reference_logprobs(model, reader.processor, ids, pictures, first, sampled, TEMPERATURE)
    return logprobs[torch.tensor(sample.loss_mask).bool()]


@pytest.mark.parametrize(
    ("name", "fast", "freeze"),
    [
        ("qwen3_vl", True, False),
        ("gemma3", True, False),
        ("qwen3_5", True, True),
        ("qwen2_5_vl", False, True),
        ("gemma4", True, True),
        *(pytest.param(name, False, False, marks=pytest.mark.slow) for name in ("qwen3_vl", "gemma3", "gemma4")),
        *(
            pytest.param(name, True, True, marks=pytest.mark.slow)
            for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe")
        ),
    ],
)
def test_logprobs_and_gradients_are_those_of_transformers(saved, monkeypatch, name, fast, freeze):
    for module in () if fast else (network, scheduler):
        monkeypatch.setattr(module, "use_fast_path", lambda model, **_: PlainPath("of this test"))
    folder, model = saved[name], make_vlm(name)
    trainer = make_trainer(folder, freeze_vision=freeze, algorithm="rloo", average="tokens")
    engine, reader = Engine(load_model(folder, torch.float32, DEVICE), kv_cache_tokens=2048), trainer.policy.reader
    engine.prefill_tokens = 60 if name == "gemma4" else 8  # less than an image
    assert engine.batched == trainer.policy.packs_prompts == fast
    samples, seconds = two_turns(engine, reader, name)
    for number, (sample, pictures) in enumerate(samples):
        expected = reference(model, reader, sample, pictures)
        trained = [value for value, counts in zip(sample.logprobs, sample.loss_mask, strict=True) if counts]
        assert trained == pytest.approx(expected.tolist(), abs=1e-4)
        (expected.sum() * (1, -1)[number % 2] / (7 * len(samples))).backward()
    if fast:  # a new image leaves the turns before it cached
        assert seconds[0].cached_tokens > len(samples[0][0].prompt_ids) - BLOCK
    groups = [[Episode([samples[first + n][0]], n) for n in range(2)] for first in range(0, len(samples), 2)]
    assert step(trainer, groups)["sampling/sampling_logp_difference/mean"] < 1e-5
    assert any("vis" in each for each in trainer.policy.trained) != freeze
    for each, parameter in trainer.policy.trained.items():
        torch.testing.assert_close(parameter.grad.cpu(), model.get_parameter(each).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_sampled_image_tokens_preemption_and_a_cache_that_ends_within_an_image(saved, name):
    reader, model = ImageReader(saved[name]), make_vlm(name)
    engine = Engine(load_model(saved[name], torch.float32, DEVICE), kv_cache_tokens=7 * BLOCK)
    prompts = [read(reader, name, "Look here:@" + end, [WIDE]) for end in "ab"]
    assert all(ids[BLOCK - 1] == ids[BLOCK] == IMAGE for ids, _ in prompts)
    sequences = [
        Sequence(ids, 36, seed=seed, images=images, logit_bias={IMAGE: 4}, score_prompt=True)
        for seed, (ids, images) in enumerate(prompts)
    ]
    sequences.append(Sequence(prompts[0][0], 36, images=prompts[0][1]))
    run(engine, [Sequence(prompts[0][0], 1, images=prompts[0][1])])
    run(engine, sequences)
    assert engine.preempted and sequences[1].cached_tokens == BLOCK and IMAGE in sequences[0].output
    for sequence in sequences:
        ids, first = sequence.prompt + sequence.output, len(sequence.prompt)
        expected = reference_logprobs(model, reader.processor, ids, [WIDE], 1, range(first, len(ids))).tolist()
        if sequence.score_prompt:
            assert sequence.prompt_logprobs == pytest.approx(expected[: first - 1], abs=1e-4)
        else:
            assert sequence.logprobs == pytest.approx(expected[first - 1 :], abs=1e-4)


def test_lora_reaches_a_trained_tower_and_the_sampler_follows(saved):
    folder, lora = saved["qwen3_vl"], {"rank": 2}
    trainer = make_trainer(folder, lora=lora, freeze_vision=False, kl_coef=0.1, activation_checkpointing=True)
    engine, policy = make_engine(folder, lora=lora, freeze_vision=False), trainer.policy
    ids, images = read(policy.reader, "qwen3_vl", *PROMPTS[0])
    for _ in range(2):
        samples = generate(engine, policy, [Sequence(ids, 4, TEMPERATURE, seed=n, images=images) for n in range(2)])
        for sample in samples:
            sample.images = list(map(in_base64, PROMPTS[0][1]))
        metrics = step(trainer, [[Episode([sample], reward) for reward, sample in enumerate(samples)]])
        assert metrics["sampling/sampling_logp_difference/mean"] < 1e-5
    assert all(each.any() for name, each in policy.weights.items() if "visual" in name and "lora_B" in name)
    assert any("deepstack" in name for name in policy.weights)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_ids_are_expanded_once_and_must_fit_their_images(saved, name):
    reader, images = ImageReader(saved[name]), [in_base64(WIDE), in_base64(TALL)]
    text = f"a{VLMS[name].mark}b{VLMS[name].mark}c"
    ids, placed = reader.read(text, images)
    assert reader.read(reader.processor.tokenizer.encode(text), images) == reader.read(ids, images) == (ids, placed)
    last = len(ids) - 1 - ids[::-1].index(IMAGE)
    for wrong in (ids[:last] + ids[last + 1 :], ids[:last] + ids[last - 1 :]):
        with pytest.raises(ConfigError, match="once they are expanded"):
            reader.read(wrong, images)
