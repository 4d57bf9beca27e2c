"""The memory plan: what it chooses, what it refuses, who follows it, and its estimate against the real code's peak."""

import collections
import contextlib
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from realsys.cli import main
from realsys.config import Job, ServerConfig
from realsys.config.devices import SERVER, TRAINER, plan_devices
from realsys.config.file import load_config
from realsys.config.plan import TrainerPlan
from realsys.errors import ConfigError
from realsys.launch import hardware
from realsys.launch.hardware import Host, Memory
from realsys.memory import estimate
from realsys.memory.entry_points import plan_in_worker, plan_run, plan_server
from realsys.memory.estimate import Device, PlannedSettings, Survey, need, usable_cache
from realsys.memory.planner import make_plan
from realsys.memory.report import as_override, checked_plan
from realsys.memory.workload import longest_prompt, run_workload
from realsys.models import chunked_scans
from realsys.models.loading import choose_dtype
from realsys.models.outline import Shape, _from_files, meta_model, outline, outline_of
from realsys.runs import device_survey
from realsys.runs.device_survey import survey_cluster, survey_locally
from realsys.runs.folder.run_folder import RunFolder
from realsys.runs.preflight import check_inputs
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends.builtin import BuiltinBackend
from realsys.serving.engine.scheduler import PREFILL_TOKENS
from realsys.serving.engine.state_pool import RESERVED
from realsys.training import logprobs
from support.control import until
from support.simulated_cuda import environment
from support.tiny import save_model, write_task


def dense(layers, hidden, inner, kv, vocabulary=151936, context=32768):
    layer = {"q_proj": [hidden, hidden], "k_proj": [kv, hidden], "v_proj": [kv, hidden], "o_proj": [hidden, hidden]}
    layer |= {"gate_proj": [inner, hidden], "up_proj": [inner, hidden], "down_proj": [hidden, inner]}
    linears = {f"{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    parameters = vocabulary * hidden + sum(outputs * inputs for outputs, inputs in linears.values())
    sizes = parameters, 0, vocabulary * hidden, linears, layers, hidden, inner, hidden, kv, False, True, vocabulary
    return Shape(*sizes, context, context, cached=2 * layers * kv, latent_queries=0, caps_logits=False)


SMALL, MEDIUM, LARGE = dense(24, 896, 4864, 128), dense(28, 1536, 8960, 256), dense(28, 3584, 18944, 512)


def config(*overrides):
    return load_config({"model": "m", "data": {"train": "t"}, "reward": "math"}, overrides)


def gpu(gb, free=None, bfloat16=True):
    return Memory(int((free or gb) * 1e9), int(gb * 1e9), bfloat16)


def colocated(gb, **options):
    return [Device("GPU 0", True, gpu(gb, **options), ranks=1, servers=1, colocated_servers=1)]


def workload(shape, *overrides, prompt=300):
    run = config(*overrides)
    return run_workload(run, shape, "float32" if run.dtype == "float32" else "bfloat16", prompt)


def random_case(rng):
    optional = [
        f"trainer.micro_batch_tokens={rng.choice([512, 8192, 65536])}",
        f"trainer.activation_checkpointing={rng.choice(['true', 'false'])}",
        f"server.kv_cache_tokens={rng.choice([4096, 1 << 20])}",
        f"server.max_context={rng.choice([2048, 16384])}",
        *("trainer.lora=true", "trainer.algorithm=ppo", "trainer.kl_coef=0.1", "workflow=multi_turn", "dtype=float32"),
    ]
    overrides = [each for each in optional if rng.random() < 0.2]
    overrides += [
        f"sampling.max_new_tokens={rng.choice([64, 1024, 16000])}",
        f"trainer.batch_size={rng.choice([2, 64])}",
    ]
    overrides += ["data.eval=e", "eval.max_new_tokens=20000"] if rng.random() < 0.2 else []
    memory, servers = gpu(rng.choice([16, 24, 48, 80, 141])), rng.choice([1, 1, 3])
    layouts = [
        [Device("GPU 0", True, memory, ranks=1, servers=servers, colocated_servers=servers)],
        [Device("GPU 0", True, memory, ranks=1, servers=1)],
        [Device("GPU 0", True, memory, servers=servers), Device("GPU 1", True, memory, ranks=1)],
    ]
    return rng.choice([SMALL, MEDIUM, LARGE]), overrides, rng.choice(layouts)


def test_a_vision_model_is_planned_for_its_whole_context_only_if_rows_have_images():
    run = config()
    for has_images in (False, True):
        work = run_workload(run, LARGE._replace(vision=1), "bfloat16", longest_prompt(run, ["a"], "", has_images))
        assert work.open_ended == has_images


def test_a_plan_obeys_the_user_keeps_the_context_and_wastes_neither_time_nor_memory():
    rng, seen = random.Random(0), collections.Counter()
    for _ in range(200):
        shape, overrides, devices = random_case(rng)
        outcome = make_plan(work := workload(shape, *overrides), devices)
        trainer, server = outcome.plan.trainer, outcome.plan.server
        assert work.trainer.micro_batch_tokens in (None, trainer.micro_batch_tokens)
        assert work.trainer.activation_checkpointing in (None, trainer.activation_checkpointing)
        assert work.server.kv_cache_tokens in (None, server.kv_cache_tokens)
        assert work.needed_context <= server.context <= min(work.context, server.kv_cache_tokens)
        assert outcome.longest >= (server.context if work.open_ended else work.longest_sample)
        roomier = [each._replace(memory=gpu(2 * each.memory.total / 1e9)) for each in devices]
        assert make_plan(work, roomier).fits or not outcome.fits
        seen[outcome.fits, trainer.activation_checkpointing] += 1
        if not outcome.fits:
            continue
        assert not outcome.impossible

        def fits(pass_tokens, checkpointing, cache, work=work, outcome=outcome, devices=devices):
            chosen = TrainerPlan(micro_batch_tokens=pass_tokens, activation_checkpointing=checkpointing)
            return all(need(work, each, PlannedSettings(chosen, outcome.longest, cache)).spare >= 0 for each in devices)

        if trainer.activation_checkpointing and work.trainer.activation_checkpointing is None:
            assert not fits(work.trainer.micro_batch_tokens or 2048, False, server.kv_cache_tokens)
        if not work.server.kv_cache_tokens:
            usable = usable_cache(work, outcome.longest if work.open_ended else work.needed_context)
            assert server.kv_cache_tokens <= max(usable, 2 * server.context + 1024) + 16
            larger = trainer.micro_batch_tokens, trainer.activation_checkpointing, server.kv_cache_tokens + 32
            assert server.kv_cache_tokens >= usable or not fits(*larger)
    assert min(seen[True, False], seen[True, True], seen[False, True]) >= 10


def test_every_remedy_that_a_refusal_names_makes_the_run_fit():
    rng, tried = random.Random(1), 0
    while tried < 15:
        shape, overrides, devices = random_case(rng)
        try:
            checked_plan(workload(shape, *overrides), devices)
        except ConfigError as refusal:
            assert " GB and a reserve of " in str(refusal)
            lines = str(refusal).partition("makes it fit:\n")[2].splitlines()
            for remedy in (line.split() for line in lines if line.startswith("  ")):
                assert make_plan(workload(shape, *overrides, *remedy), devices).fits, remedy
                tried += 1


def test_a_workflow_gets_the_context_that_the_trainer_has_room_for_and_is_told():
    run, shape = config("workflow=multi_turn"), SMALL._replace(context=1 << 20, context_limit=None)
    decision = plan_run(run, shape, 300, Survey(colocated(24), True), None)
    context = decision.plan.server.context
    assert 16384 < context < shape.context and not decision.warning
    assert f"a context of only {context:,} tokens" in decision.summary
    with pytest.raises(ConfigError, match=r"server\.max_context=null"):
        checked_plan(workload(shape, "workflow=multi_turn", f"server.max_context={2 * context}"), colocated(24))


def test_trunks_get_only_the_room_that_is_left():
    rng, seen = random.Random(2), collections.Counter()
    for _ in range(100):
        shape, overrides, devices = random_case(rng)
        free, without = (
            make_plan(workload(shape, *overrides, f"trainer.trunk_tokens={x}"), devices) for x in ("null", 0)
        )
        tokens, free.plan.trainer.trunk_tokens = free.plan.trainer.trunk_tokens, 0
        assert (free.plan, free.fits) == (without.plan, without.fits)
        assert all(ours.estimate >= theirs.estimate for ours, theirs in zip(free.needs, without.needs, strict=True))
        seen[free.fits, tokens > 0] += 1
    assert seen[True, True] >= 10
    assert make_plan(workload(SMALL), colocated(80)).plan.trainer.trunk_tokens == 300  # the longest prompt
    too_many = workload(SMALL, "workflow=multi_turn", "trainer.trunk_tokens=100000")
    assert make_plan(too_many, colocated(24)).plan.trainer.trunk_tokens == 100000


def test_a_gpu_that_another_program_fills_has_less_room():
    assert make_plan(workload(MEDIUM), colocated(80)).fits
    with pytest.raises(ConfigError, match=r"Other programs hold 50\.0 GB"):
        checked_plan(workload(MEDIUM), colocated(80, free=30))


def test_a_cpu_keeps_its_defaults_while_they_fit_and_refuses_only_what_surely_does_not():
    def plan(free, total):
        host = Device("this machine", False, Memory(free * 1e9, total * 1e9, False), 1, 1, hosts_run=True)
        outcome, warning = checked_plan(workload(SMALL, "dtype=float32"), [host])
        trainer = outcome.plan.trainer
        return trainer.micro_batch_tokens, trainer.activation_checkpointing, bool(warning)

    assert plan(64, 64) == (1280, False, False)
    assert plan(22, 64) == (1280, True, False)
    assert plan(2, 12) == (320, True, True)
    with pytest.raises(ConfigError, match="not enough memory"):
        plan(8, 8)


def tenants(found):
    return {each.name: (each.ranks, each.servers, each.colocated_servers) for each in found.devices if each.is_gpu}


def test_the_survey_knows_who_shares_which_gpu(monkeypatch):
    def survey_of(count, *overrides):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        return survey_locally(run := config(*overrides), plan_devices(run, count))

    monkeypatch.setattr(
        device_survey, "survey_by_id", lambda ids: {each: gpu(80, bfloat16=each != "2") for each in ids}
    )
    assert tenants(survey_of(1, "workers.generation_server=3")) == {"GPU 0": (1, 3, 3)}
    assert tenants(survey_of(2, "server.tensor_parallel=2")) == {"GPU 0": (1, 1, 1), "GPU 1": (0, 1, 1)}
    assert tenants(survey_of(2, "workers.model_worker.env={CUDA_VISIBLE_DEVICES: 7}")) == {
        "GPU 0": (0, 1, 0),
        "GPU 7": (1, 0, 0),
    }
    assert tenants(survey_of(2, "server={backend: vllm, urls: '127.0.0.1:1'}")) == {"GPU 0": (1, 0, 0)}
    assert survey_of(3).bfloat16 and not survey_of(3, "workers.model_worker=2").bfloat16


def test_a_cluster_is_planned_for_the_smallest_gpu_that_a_worker_may_get():
    cpu = Memory(1e12, 1e12, False)
    nodes = [Host("head", cpu, [], {}), Host("new", cpu, [gpu(80)] * 2, {"GPU": 2, "new": 2})]
    nodes.append(Host("old", cpu, [gpu(32, bfloat16=False)], {"GPU": 1}))

    def survey_of(*overrides):
        found = survey_cluster(run := config("launcher=ray", *overrides), plan_devices(run, 3), nodes)
        return [each.memory.total / 1e9 for each in found.devices], found.bfloat16

    assert survey_of() == ([32, 32], False)
    assert survey_of("workers.model_worker.resources={new: 1}") == ([80, 32], False)
    assert survey_of(*(f"workers.{name}.resources={{new: 1}}" for name in (TRAINER, SERVER))) == ([80, 80], True)


def test_external_workers_plan_for_their_own_devices_in_the_run_s_dtype(tiny_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = config("network.interface=lo", *(f"workers.{name}.external=true" for name in (TRAINER, SERVER)))
    plan = plan_run(run, outline(tiny_model), 20, survey_locally(run, plan_devices(run, 0)), None).plan
    assert (plan.dtype, plan.trainer, plan.server) == ("bfloat16", None, None)
    job = Job(run=run.with_plan(plan), model_folder=tiny_model, weights_folder="", digests={}, plan=plan)
    trainer = plan_in_worker(job, TRAINER, 0, lambda: (gpu(16, bfloat16=False), True))
    server = plan_in_worker(job, SERVER, 0, lambda: (gpu(16), False))
    assert trainer.dtype == server.dtype == "bfloat16" and trainer.trainer.micro_batch_tokens == 16384
    job.plan = server
    assert plan_in_worker(job, SERVER, 0, None) is server
    assert plan_in_worker(job, SERVER, 1, lambda: (gpu(16), True)).server != server.server  # `realsys scale` added it


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_a_model_s_files_give_the_sizes_that_transformers_does(tmp_path, architecture):
    folder = save_model(tmp_path / "model", architecture)
    assert _from_files(tmp_path / "model") == outline_of(meta_model(folder))


def test_the_cpu_s_flags_give_the_dtype_that_torch_would():
    assert hardware.host_memory().bfloat16 == (choose_dtype("auto", torch.device("cpu")) is torch.bfloat16)


def test_the_longest_prompt_is_counted_in_tokens_wherever_it_is(tmp_path, tiny_model):
    task = write_task(tmp_path, tiny_model)
    with open(load_config(task).data.train, "r+") as rows:
        last = json.loads(rows.readlines()[-1])
        print(json.dumps(last | {"prompt": "assistant " * 500}), file=rows)
    assert 500 < check_inputs(load_config(task)).prompt_tokens < 600
    assert check_inputs(load_config(task, ["data.max_prompt_tokens=100"])).prompt_tokens == 100


def test_a_resumed_run_keeps_its_dtype_and_the_first_release_s_defaults_are_no_change(tmp_path):
    run, folder = config(f"run_dir={tmp_path}"), RunFolder(tmp_path)
    written = run.plain()
    written["trainer"] |= {"micro_batch_tokens": 1280, "activation_checkpointing": False}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(written))
    (tmp_path / "run.json").write_text('{"format_version": 1, "digests": {}}')
    (tmp_path / "metrics.jsonl").write_text('{"loss": 0}\n')
    assert folder.begin(run, {}) == [] and folder.trained_dtype() is None
    folder.record_dtype("float32")
    given = config(f"run_dir={tmp_path}", "trainer.micro_batch_tokens=1280")
    assert folder.begin(given, {}) == ["trainer.micro_batch_tokens: null -> 1280"]
    assert folder.begin(run, {}) == ["trainer.micro_batch_tokens: 1280 -> null"]
    for dtype, expected in (("auto", "float32"), ("bfloat16", "bfloat16")):
        decision = plan_run(config(f"dtype={dtype}"), SMALL, 9, Survey(colocated(80), True), folder.trained_dtype())
        assert decision.plan.dtype == expected


@pytest.mark.slow
def test_a_run_that_cannot_fit_its_gpu_is_refused_by_a_controller_without_torch(tmp_path, tiny_model):
    script = """
import sys
from realsys.cli import main

print(main(["train", sys.argv[1], "server.kv_cache_tokens=1000000000"]), {"torch", "transformers"} & set(sys.modules))
"""
    argv = [sys.executable, "-c", script, write_task(tmp_path, tiny_model)]
    done = subprocess.run(argv, env=environment(memory=24 * 10**9), capture_output=True, text=True, timeout=120)
    assert done.stdout.endswith("2 set()\n"), done.stderr
    assert "GPU 0: " in done.stderr and "of 24.0 free" in done.stderr and "server.kv_cache_tokens=null" in done.stderr
    assert not list((tmp_path / "run" / "logs").glob("*worker*"))


def test_serve_refuses_a_model_that_cannot_fit_in_its_own_flags(tiny_model, capsys, monkeypatch):
    monkeypatch.setattr("realsys.memory.entry_points.own_memory", lambda index: (gpu(24), True))
    monkeypatch.setattr("signal.signal", lambda *args: None)
    monkeypatch.setattr("realsys.launch.resources.keep_memory", lambda: None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert main(["serve", tiny_model, "--port=0", "--kv-cache-tokens=1000000000"]) == 2
    assert "makes it fit:\n  (without --kv-cache-tokens)" in capsys.readouterr().err


def test_serve_starts_without_room_for_an_update_and_says_so(monkeypatch):
    monkeypatch.setattr("realsys.memory.entry_points.outline", lambda folder: LARGE)
    for gb, warns in ((80, False), (24, True)):
        monkeypatch.setattr("realsys.memory.entry_points.own_memory", lambda index, gb=gb: (gpu(gb), True))
        decision = plan_server("", "auto", ServerConfig(), as_override)
        assert decision.plan.server.context == LARGE.context and 0 <= decision.needs[0].spare < 1e6
        assert ("updates are off" in "".join(decision.warning)) == bool(decision.update_refusal) == warns


def test_a_server_stages_one_version_at_a_time(tmp_path, tiny_model):
    events = []

    def receive(version, current):
        events.append((version["number"], server.engine.version))
        return {name: each.detach().clone() for name, each in current.items()}

    run = load_config(write_task(tmp_path, tiny_model, server={"kv_cache_tokens": 128}))
    job = Job(run=run, model_folder=tiny_model, weights_folder=str(tmp_path), digests={})
    with contextlib.closing(HttpServer(bind("127.0.0.1", 0, "key"), "key")) as http, contextlib.ExitStack() as owned:
        server = BuiltinBackend(job, 0, http, lambda: None, receive, owned)
        probe = {"probe_ids": [1, 2, 3], "probe_logprobs": server.engine.probe([1, 2, 3])}
        replies = [server.load({"number": number, **probe}) for number in (1, 2, 3)]
        server._reader.submit(int).result(60)  # all that was started has been received
        until(lambda: server.poll() or replies[-1].done())
    assert events == [(1, None), (2, 1), (3, 2)] and all(reply.result(0) < 1e-4 for reply in replies)


def test_the_estimate_has_the_trainer_s_and_the_engine_s_constants():
    assert (chunked_scans.PIECE_TOKENS, len(RESERVED)) == (estimate.SCAN_PIECE_TOKENS, estimate.RESERVED_STATES)
    assert (logprobs.CHUNKS_KEPT, PREFILL_TOKENS["cuda"]) == (estimate.LOGIT_CHUNKS_KEPT, estimate.PREFILL_TOKENS)
    for vocabulary, dtype, kind in itertools.product((512, 151936), (torch.float32, torch.bfloat16), ("cpu", "cuda")):
        rows = logprobs.chunk_rows(vocabulary, dtype, torch.device(kind))
        assert estimate.logit_rows(vocabulary, dtype.itemsize, kind == "cuda") == rows


@pytest.mark.parametrize(("gb", "lora", "checkpointing"), [(48, False, False), (16, True, True)])
def test_the_real_trainer_and_engine_stay_within_the_plan(monkeypatch, gb, lora, checkpointing):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu_memory

    # With a small vocabulary and few layers, neither the logits nor the weights hide an error in the rest.
    model = gpu_memory.QWEN25_7B | {"num_hidden_layers": 4, "vocab_size": 32000}
    settings = {"trainer": {"lora": lora}, "sampling": {"max_new_tokens": 30000}, "server": {"max_running": 16}}
    found = gpu_memory.meter(gpu_memory.Case(model, gb, settings))
    assert found["activation_checkpointing"] == checkpointing
    for part in ("", "step_", "working_"):
        assert found[f"{part}estimate_gb"] == pytest.approx(found[f"{part}peak_gb"], rel=0.1), part
