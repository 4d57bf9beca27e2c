"""The engine's CUDA path, on the machine's GPU or else on the simulated one, against the CPU's and transformers."""

import random

import pytest
import torch

from realsys.models.cuda import driver, paged_attention
from realsys.models.vision import ImageReader
from realsys.protocol import ProbeMismatch
from realsys.serving.engine import Engine, shared_tiles
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sleep import PARTS
from realsys.weights.probe import check_probe
from support.simulated_cuda import CUDA, real_or_simulated, simulate
from support.simulated_cuda.operators import STAND_INS
from support.tiny import WORDS, make_model, plain_logprobs
from support.vlms import VLMS, in_base64, make_vlm, picture, reference_logprobs, save_vlm

PROBE = [(7 + 13 * i) % len(WORDS) for i in range(24)]


def make_engine(model=None, device=CUDA, **options):
    return Engine(model or make_model(), device=device, **{"kv_cache_tokens": 256, "max_running": 12} | options)


def run(engine, *sequences):
    for sequence in sequences:
        engine.submit(sequence)
    while engine.busy:
        engine.step()
    return sequences


def weights_of(model):
    return {name: value.detach() for name, value in model.named_parameters()}


@torch.no_grad()
def gap(model, sequence, part=slice(None)):
    expected = plain_logprobs(model, sequence.prompt, sequence.output, sequence.temperature or 1.0)
    return (expected - torch.tensor(sequence.logprobs))[part].abs().max()


def crowd(engine):
    """Sequences that share prompts, join at different times, stop early, are cancelled and are preempted."""
    rng, engine.prefill_tokens = random.Random(0), 40
    prompts = [rng.choices(range(len(WORDS)), k=length) for length in (1, 15, 16, 17, 70)]
    choices = {"temperature": [0, 0.7, 1], "top_p": [0.8, 1], "presence_penalty": [0, 0.5], "top_logprobs": [0, 2]}
    sequences = [Sequence([4] * 13, 30, seed=seed) for seed in range(4)]  # together they outgrow the cache
    engine.waiting.extend(sequences)
    for seed in range(8):
        settings = {name: rng.choice(values) for name, values in choices.items()}
        stop_ids = frozenset(rng.sample(range(len(WORDS)), seed % 2 * 8))
        sequences.append(Sequence(rng.choice(prompts), rng.randint(1, 20), stop_ids=stop_ids, seed=seed, **settings))
        engine.submit(sequences[-1])
        engine.submit(cancelled := Sequence([3, seed], 30))
        engine.step()
        cancelled.cancelled = True
    run(engine)
    return sequences


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.output, ours.finish) == (theirs.output, theirs.finish)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert [best["token"].tolist() for best in ours.best] == [best["token"].tolist() for best in theirs.best]


@pytest.mark.parametrize("architecture", [pytest.param("gpt2", marks=pytest.mark.slow), "partly-sliding"])
def test_a_crowd_gets_the_tokens_that_it_gets_on_a_cpu(architecture, caplog):
    expected = crowd(make_engine(make_model(architecture), torch.device("cpu"), kv_cache_tokens=4096))
    with real_or_simulated():
        engine = make_engine(make_model(architecture), kv_cache_tokens=176)
        assert_same(crowd(engine), expected)
        assert engine.graphs.enabled and engine.preempted
    assert {each.finish for each in expected} == {"stop", "length"} and not caplog.text


def groups_under_one_system_prompt(engine):
    """Groups join while others decode, and their samples end at different steps, so that slots are used again."""
    rng, sequences = random.Random(0), []
    system = rng.choices(range(len(WORDS)), k=35)
    for length in (40, 3, 45, 62):
        prompt = system + rng.choices(range(len(WORDS)), k=length)
        sequences += [Sequence(prompt, rng.randint(2, 12), seed=rng.randrange(1000)) for _ in range(3)]
        engine.waiting.extend(sequences[-3:])
        for _ in range(3):
            engine.step()
    run(engine)
    return sequences


@pytest.mark.parametrize("architecture", ["llama", "capped"])
def test_shared_prefixes_are_read_in_tiles_and_give_the_same_tokens(architecture, monkeypatch, caplog):
    plans, plan_tiles, options = [], shared_tiles.plan_tiles, {"kv_cache_tokens": 1024, "max_running": 7}
    monkeypatch.setattr(shared_tiles, "MIN_SAVED_BLOCKS", 0)
    monkeypatch.setattr(shared_tiles, "plan_tiles", lambda *args: plans.append(plan_tiles(*args)) or plans[-1])
    expected = groups_under_one_system_prompt(make_engine(make_model(architecture), torch.device("cpu"), **options))
    with real_or_simulated():
        engine = make_engine(make_model(architecture), **options)
        assert_same(groups_under_one_system_prompt(engine), expected)
        assert engine.graphs.enabled and not caplog.text
    assert {count for _, coverage in plans for count in coverage[:, paged_attention.COUNT]} == {0, 1, 2}


def test_tiles_are_planned_only_when_the_batch_changes_and_without_a_wait(monkeypatch):
    plans, plan_tiles = [], shared_tiles.plan_tiles
    monkeypatch.setattr(shared_tiles, "MIN_SAVED_BLOCKS", 0)
    monkeypatch.setattr(shared_tiles, "plan_tiles", lambda *args: plans.append(len(args[0])) or plan_tiles(*args))
    with simulate():
        engine = make_engine()
        engine.waiting.extend(Sequence([5] * 44, length) for length in (8, 12, 12))
        for _ in range(3):
            engine.step()
        plans.clear()
        torch.cuda.set_sync_debug_mode("error")
        run(engine)
    assert plans == [2]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_images_and_their_shifted_positions_pass_through_the_graphs(tmp_path, name):
    reader, model, shown = ImageReader(save_vlm(tmp_path, name)), make_vlm(name), [picture(48, 24)]
    ids, images = reader.read(f"Look: {VLMS[name].mark} and now say what it is.", [in_base64(shown[0])])
    with real_or_simulated():
        engine = make_engine(make_vlm(name))
        engine.prefill_tokens = 16
        seeing, blind = run(engine, Sequence(ids, 3, seed=0, images=images), Sequence([20, 21], 5, seed=0))
        assert engine.graphs.enabled
    sampled = range(len(ids), len(ids) + 3)
    expected = reference_logprobs(model, reader.processor, ids + seeing.output, shown, len(ids), sampled)
    assert seeing.logprobs == pytest.approx(expected.tolist(), abs=1e-4) and gap(model, blind) < 1e-4


def test_the_plain_path_takes_an_update_in_place():
    new = make_model("plain", seed=1)
    with real_or_simulated():
        engine = make_engine(make_model("plain"))
        engine.swap(weights_of(new), 1)
        (sequence,) = run(engine, Sequence([5] * 9, 3))
        assert not engine.batched and engine.model.device == CUDA
    assert gap(new, sequence) < 1e-4


def test_a_steady_step_launches_two_graphs_and_waits_once():
    with simulate() as card:
        engine = make_engine()
        settings = [{"top_p": 0.9, "top_logprobs": 3}, {"repetition_penalty": 1.1}, {"temperature": 0}]
        for options in settings:
            engine.submit(Sequence([5, 6], 40, **options))
        for _ in range(4):
            engine.step()
        card.reset_counts()
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(20):  # across the end of a block
            engine.step()
        assert card.launches["graph"] == 2 * 20 and card.launches.total() <= 12 * 20
        assert [(where.split(" ", 1)[1], count) for where, count in card.blocking.items()] == [
            ("wait for an event", 20)
        ]


def test_graphs_survive_an_update_and_a_sleep_and_serve_the_new_weights(monkeypatch):
    models = [make_model(seed=seed) for seed in range(3)]
    with real_or_simulated():
        engine = make_engine()
        engine.submit(sequence := Sequence(list(range(20)), 12))
        for _ in range(5):
            engine.step()
        monkeypatch.setattr(engine.graphs, "_run_and_capture", None)  # what has been captured must do from here on
        prepared = engine.prepare(weights_of(models[1]))
        engine.step()
        engine.swap(prepared, 1)
        (later,) = run(engine, Sequence(list(range(20)), 4))
        assert sequence.versions == [0] * 6 + [1] * 6  # the sixth was sampled before the swap, and read after it
        assert gap(models[0], sequence, slice(6)) < 1e-4 and gap(models[1], later) < 1e-4

        engine.submit(interrupted := Sequence([5] * 10, 8))
        engine.step()
        engine.step()
        engine.sleep(PARTS)
        engine.wake(PARTS)
        run(engine)
        assert gap(models[1], interrupted) < 1e-4 and len(interrupted.output) == 8

        engine.sleep(PARTS)
        engine.swap(weights_of(models[2]), 2)
        engine.wake(PARTS)
        assert gap(models[2], *run(engine, Sequence([5], 8))) < 1e-4

        engine.swap({"model.norm.weight": 2 * models[2].model.norm.weight.detach()}, 3)  # only a part, as under LoRA
        models[2].model.norm.weight.data *= 2
        engine.sleep(PARTS)
        engine.wake(PARTS)
        assert gap(models[2], *run(engine, Sequence([5], 8))) < 1e-4


def test_sleep_frees_the_weights_and_the_cache():
    with simulate(numbers=False) as card:
        engine = make_engine(kv_cache_tokens=1 << 16)
        awake, cache = card.used, (1 << 16) * 2 * 2 * 16 * 4
        engine.sleep(PARTS)
        assert awake - card.used >= cache + sum(each.nbytes for each in engine.weights.values())
        engine.wake(PARTS)
        assert card.used == awake


@pytest.mark.parametrize("fault", [None, "decode kernel", "prefill kernel", "stale graph"])
def test_the_probe_sees_a_fault_in_what_samples(fault, monkeypatch):
    new, attend = make_model(seed=1), STAND_INS["realsys::paged_attention"]
    version = {"number": 1, "probe_logprobs": plain_logprobs(new, PROBE[:1], PROBE[1:]).tolist()}

    def forgetful(*args):
        *given, window, prefill, splits = args
        attend(*given, 2 if prefill == (fault == "prefill kernel") else window, prefill, splits)

    with simulate():
        engine = make_engine()
        if fault == "stale graph":  # the weights get new addresses, and the graphs keep the old
            old = [each.data for each in engine.weights.values()]
            for parameter, tensor in zip(engine.weights.values(), old, strict=True):
                parameter.data = tensor.clone()
        elif fault:
            monkeypatch.setitem(STAND_INS, "realsys::paged_attention", forgetful)
        engine.swap(weights_of(new), 1)
        assert fault != "stale graph" or check_probe(version, engine._model_version.score(PROBE), torch.float32) < 1e-4
        found = engine.probe(PROBE)
    if fault:
        with pytest.raises(ProbeMismatch):
            check_probe(version, found, torch.float32)
    else:
        assert check_probe(version, found, torch.float32) < 1e-5


def test_a_swap_that_fails_halfway_leaves_nothing_to_serve():
    with real_or_simulated():
        engine = make_engine()
        engine.submit(Sequence([5], 8))
        with pytest.raises(RuntimeError, match="size"):
            engine.swap(weights_of(make_model(seed=1)) | {"model.norm.weight": torch.ones(3)}, 1)
        assert engine.version is None and not engine.busy


def broken(*args, **options):
    raise RuntimeError("no kernel image is available\nfor this device")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("attention is wrong", "the paged-attention kernel"),
        ("tiles are wrong", "decoding over shared prefixes"),
        ("thresholds raises", "the top-k and top-p kernel"),
        ("the model waits for the device", "decoding with CUDA graphs"),
        ("a replay does nothing", "decoding with CUDA graphs"),
        ("no virtual memory", "CUDA's virtual memory"),
    ],
)
def test_a_fast_path_that_fails_its_trial_is_named_in_one_line_and_replaced(fault, named, monkeypatch, caplog):
    def generate(engine):
        sequences = [Sequence([5] * (9 + 4 * seed), 6, top_p=0.8, seed=seed) for seed in range(3)]
        run(engine, *sequences[:2])
        engine.sleep(PARTS)
        engine.wake(PARTS)
        run(engine, sequences[2])
        return sequences

    expected, model = generate(make_engine(device=torch.device("cpu"))), make_model()
    with simulate(), monkeypatch.context() as patch:
        match fault:
            case "attention is wrong":
                patch.setattr(paged_attention, "paged_attention", lambda q, *args: q)
            case "tiles are wrong":
                right = paged_attention.paged_attention
                patch.setattr(paged_attention, "paged_attention", lambda *args: args[0] if args[-1] else right(*args))
            case "thresholds raises":
                patch.setattr(torch.ops.realsys, "thresholds", broken)
            case "the model waits for the device":
                model.model.norm.register_forward_pre_hook(lambda _, args: args[0].sum().item() and None)
            case "a replay does nothing":
                patch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
            case "no virtual memory":
                patch.setattr(driver.library(), "cuMemAddressReserve", lambda *args: 1)
        assert_same(generate(make_engine(model)), expected)
    assert len(caplog.text.splitlines()) == 1 and f"{named} failed its start-up trial" in caplog.text
