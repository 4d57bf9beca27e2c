"""A beginning that several micro-batches share is computed once, and the gradient stays that of the plain path."""

import contextlib
import dataclasses
import itertools
import random
import weakref
from pathlib import Path

import pytest
import torch
import transformers

from realsys import Episode, Sample
from realsys.config import RunConfig
from realsys.config.plan import TrainerPlan
from realsys.memory.estimate import PlannedSettings, activations
from realsys.memory.workload import run_workload
from realsys.models import cpu
from realsys.models.outline import outline
from realsys.training import network, policy
from realsys.training.packing import Item, pack
from realsys.training.trunks import TrunkOutputs
from support.families import FAMILIES, make_family, save_family
from support.simulated_cuda import CUDA, real_or_simulated, simulate
from support.tiny import plain_logprobs
from support.training import gradient, make_trainer, step

WIDE = {"hidden_size": cpu.NARROWEST, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each forward pass. Even the shortest trunk counts as worth its pass."""
    monkeypatch.setattr(policy, "LEAST_SAVING", {"cpu": 1, "cuda": 1})
    lengths, run = [], network.hidden_states
    monkeypatch.setattr(network, "hidden_states", lambda *args: lengths.append(len(args[1])) or run(*args))
    return lengths


def conversations():
    """Two groups with a system prompt, and one without. In each, two episodes share a trained turn.

    One sample is the beginning of others, and each sample's last two tokens are its own.
    """
    rng, groups = random.Random(0), []

    def words(count):
        return rng.choices(range(10, 20), k=count)

    system = [3, *words(8)]
    for prompt in ([*system, 4, *words(3)], [*system, 5, *words(2)], [6, *words(5)]):
        turn = [7, *words(4)]
        outputs = [*turn, 8, *words(6)], [*turn, 9, *words(5)], [8, *words(10)]
        masks = ([1, 1, 0, 1] + [1] * (len(output) - 4) for output in outputs)
        samples = [
            Sample(prompt, x, mask, [-3.0] * len(x), [0] * len(x), "stop")
            for x, mask in zip(outputs, masks, strict=True)
        ]
        groups.append([Episode([sample], rng.random()) for sample in samples])
    first = groups[0][0].samples[0]
    groups[0][0].samples.append(Sample(first.prompt_ids, first.output_ids[:2], [1, 1], [-3.0] * 2, [0] * 2, "stop"))
    return groups


def distinct_prefixes(items):
    numbers = {}  # a number for each pair of a prefix's number and a next token
    for each in items:
        prefix = None
        for token in each.inputs:
            prefix = numbers.setdefault((prefix, token), len(numbers))
    return len(numbers)


def tokens_passed(batches):
    return sum(len(row.ids) for row in {row for batch in batches for row in (batch, *batch.trunks)})


def item(prompt, output):
    return Item(Sample(prompt, output, [1] * len(output), [], [], "stop"))


def test_trunks_and_micro_batches_hold_each_sample_within_the_budget():
    nested = 0
    for seed in range(300):
        rng, sequences = random.Random(seed), [[3, 4]]
        for _ in range(10):
            earlier = rng.choice(sequences)
            sequences.append(earlier[: rng.randint(2, 30)] + rng.choices(range(3), k=rng.randint(0, 9)))
        items = [item(ids[: (start := rng.randrange(1, len(ids)))], ids[start:]) for ids in sequences]
        batches = pack(items, budget := rng.randint(1, 40), 1, most := rng.randint(0, 30), rng.randint(1, 12))
        assert sorted(id(each) for batch in batches for each in batch.items) == sorted(map(id, items))
        for batch in batches:
            ids = [token for row in (*batch.trunks, batch) for token in row.ids]
            positions = [position for row in (*batch.trunks, batch) for position in row.positions]
            assert batch.ids and batch.past <= most and (len(ids) <= budget or len(batch.items) == 1)
            for index, each in enumerate(batch.items, bool(batch.trunks)):
                found = [(positions[row], ids[row]) for row in batch.tree.rows_of(index)]
                assert found == list(enumerate(each.inputs))
        for trunk in (trunks := {trunk for batch in batches for trunk in batch.trunks}):
            under = [at for at, batch in enumerate(batches) if trunk in batch.trunks]
            assert under == list(range(under[0], under[-1] + 1)) and len(under) > 1
        assert sum(len(row.own_sources) for row in (*batches, *trunks)) == sum(each.length for each in items)
        nested += any(trunk.trunks for trunk in trunks)
    assert nested > 50


@pytest.mark.parametrize(
    ("system", "question", "prompts", "answers", "length", "budget", "trunks"),
    [(1000, 60, 4, 4, 384, 3584, 1), (24, 70, 2, 8, 1024, 1280, 2), (24, 70, 4, 8, 128, 1280, 0)],
    ids=["agents", "long answers", "short answers"],
)
def test_a_step_passes_few_more_tokens_than_it_has_prefixes(system, question, prompts, answers, length, budget, trunks):
    items = [
        item([0] * system + [1 + prompt] * question, [answer] * length)
        for prompt, answer in itertools.product(range(prompts), range(answers))
    ]
    batches = pack(items, budget, 1, system + question, policy.LEAST_SAVING["cpu"])
    assert len({trunk for batch in batches for trunk in batch.trunks}) == trunks
    assert tokens_passed(batches) == distinct_prefixes(items) + (0 if system > 100 else system * (prompts - 1))


@pytest.mark.parametrize(
    ("name", "sizes", "checkpointing", "on_gpu"),
    [
        ("gemma2", {}, True, False),  # a sliding window and a soft cap
        ("gpt_oss", WIDE, False, False),  # the compiled kernel, with a sliding window and sinks
        pytest.param("gpt_oss", {}, True, True, marks=pytest.mark.slow),
        ("gemma4_text", {}, True, False),  # layers that read another's keys and values
        ("deepseek_v3", {}, False, True),  # keys and values of different sizes
    ],
)
def test_loss_and_gradient_are_those_of_a_plain_pass_for_each_sample(
    tmp_path, monkeypatch, passes, name, sizes, checkpointing, on_gpu
):
    monkeypatch.setitem(FAMILIES, name, dataclasses.replace(FAMILIES[name], settings=FAMILIES[name].settings | sizes))
    original, groups = make_family(name), conversations()
    samples = [sample for group in groups for episode in group for sample in episode.samples]
    with real_or_simulated() if on_gpu else contextlib.nullcontext(torch.device("cpu")) as device:
        settings = {"algorithm": "sft", "micro_batch_tokens": 25, "activation_checkpointing": checkpointing}
        trainer = make_trainer(save_family(tmp_path, name), device=device, **settings)
        passes.clear()
        metrics = step(trainer, groups)
        grads = {key: each.grad.cpu() for key, each in trainer.policy.trained.items()}
    assert len(passes) > 8 and sum(passes) <= distinct_prefixes(list(map(Item, samples))) + 2
    kept = [plain_logprobs(original, x.prompt_ids, x.output_ids)[torch.tensor(x.loss_mask).bool()] for x in samples]
    (loss := -torch.cat(kept).mean()).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for key, each in original.named_parameters():
        assert (grads[key] - each.grad).norm() <= 1e-3 * each.grad.norm() + 1e-6, key


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        # In the first layer, the keys need no gradient.
        ("mistral", {"lora": {"rank": 2, "target_modules": ["q_proj", "v_proj"]}, "kl_coef": 0.1, "minibatches": 2}),
        ("llama", {"algorithm": "ppo", "kl_coef": 0.1, "activation_checkpointing": True}),
        ("qwen3", {"algorithm": "gspo", "entropy_coef": 0.1}),
    ],
)
def test_two_steps_end_as_with_one_micro_batch(tmp_path, passes, name, settings):
    folder, sides = save_family(tmp_path, name), []
    for budget in (1000, 25):
        torch.manual_seed(0)
        trainer = make_trainer(folder, micro_batch_tokens=budget, adam_eps=1e-2, **settings)
        passes.clear()
        metrics = [step(trainer, conversations()) for _ in range(2)][-1]
        sides.append(
            (metrics, torch.cat([*map(gradient, filter(None, (trainer.policy, trainer.critic)))]), sum(passes))
        )
    (expected, expected_grad, least), (found, found_grad, passed) = sides
    assert found == pytest.approx(expected, abs=1e-4, rel=1e-3)
    assert (found_grad - expected_grad).norm() < 1e-3 * expected_grad.norm()
    assert passed < 1.03 * least


def test_flash_attention_continues_a_trunk_without_waiting_for_the_device(tmp_path, passes):
    folder = save_family(tmp_path, "mistral")
    step(expected := make_trainer(folder, device=torch.device("cpu"), algorithm="sft", trunk_tokens=0), conversations())
    with simulate() as card:
        trainer = make_trainer(folder, torch.bfloat16, device=CUDA, algorithm="sft", micro_batch_tokens=25)
        card.reset_counts()
        passes.clear()
        step(trainer, conversations())
        waits, found = {place.partition(":")[0] for place in card.blocking}, gradient(trainer.policy)
    assert card.launches["aten::_flash_attention_backward"] >= 2 * len(passes) > 16
    assert waits == {"optimizer.py", "accumulator.py"}  # for the gradient's norm and the metrics, after all passes
    assert (found - gradient(expected.policy)).norm() < 0.1 * found.norm()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_nested_trunks_stay_within_the_estimate(tmp_path, monkeypatch, checkpointing):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu_memory

    sizes = gpu_memory.QWEN3_06B | {"num_hidden_layers": 4, "vocab_size": 4096}
    transformers.AutoConfig.for_model(**sizes).save_pretrained(tmp_path)
    plan = TrainerPlan(micro_batch_tokens=16384, activation_checkpointing=checkpointing, trunk_tokens=15400)
    run = RunConfig.model_validate(
        {"model": str(tmp_path), "data": {"train": "-"}, "reward": "math", "workflow": "multi_turn"}
    )
    work = run_workload(run, outline(str(tmp_path)), "bfloat16", 100)
    episodes = [
        Episode(
            [Sample([1] * 11000 + [a] * 2200 + [b] * 2200, [c] * 984, [1] * 984, [0.0] * 984, [0] * 984, "stop")], c
        )
        for a, b, c in itertools.product((2, 3), (4, 5), (6, 7))
    ]
    with simulate(memory=10**12, numbers=False) as card, gpu_memory.without_weights():
        trainer = make_trainer(tmp_path, torch.bfloat16, device=CUDA, **plan.model_dump())
        step(trainer, [episodes[:2]])  # which makes Adam's state
        before, first_passes = card.used, trainer.passes
        card.reset_counts()
        step(trainer, [episodes])
        assert trainer.passes - first_passes == 8 + 2 * (1 + 2 + 4) and card.used == before
    assert 0.6 < (card.peak - before) / activations(work, True, PlannedSettings(plan, 16384, 0)) < 1


def test_a_trunk_s_gradients_are_summed_in_float32():
    outputs, weight = TrunkOutputs(), torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    outputs.tensors["k"] = weight * 1
    for _ in range(512):  # a sum in bfloat16 would stop at 256
        outputs.add_gradient("k", torch.ones_like(weight))
    outputs.backward()
    assert weight.grad == 512


def test_a_hybrid_has_no_trunks(tmp_path, passes):
    items = [item([3] * 70, [answer] * 9) for answer in range(4)]
    for name, has_trunks in (("lfm2", False), ("llama", True)):
        batches = make_trainer(save_family(tmp_path / name, name)).policy.micro_batches(items, 80, 80)
        assert [bool(batch.trunks) for batch in batches] == [has_trunks] * 4


def test_an_abandoned_step_frees_its_trunks(tmp_path, passes):
    trainer = make_trainer(save_family(tmp_path, "llama"), micro_batch_tokens=25, activation_checkpointing=True)
    inputs, work = [], trainer.step(conversations())
    trainer.policy.model.model.layers[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    next(work)
    assert inputs[0]() is not None
    work.close()
    assert inputs[0]() is None
