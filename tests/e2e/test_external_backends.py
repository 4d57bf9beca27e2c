"""Runs on SGLang and vLLM, for which `realsys serve` stands in. benchmarks/real_peers.py runs the real vLLM."""

import os
import shutil
import signal

import psutil
import pytest
import torch

from realsys.config import Job
from realsys.config.file import load_config
from realsys.config.plan import Plan, ServerPlan
from realsys.errors import ConfigError
from realsys.launch.hardware import Memory
from realsys.serving.backends.external_process import command_line
from support.families import save_family
from support.runs import Run, check_history, train
from support.serving import Served
from support.tiny import make_model, make_tokenizer, write_task

STAND_IN = """
import os, socket, sys
from realsys.cli import main
from realsys.serving.engine import Engine

if "--enable-lora" in sys.argv:
    sys.exit(2)  # as a release does that lacks one of these arguments
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))  # vLLM's first pair is `serve` and the model
assert flags["--host"] == "127.0.0.1" and flags["--mine"] == "a b"
key = os.environ.get("VLLM_API_KEY") or flags["--api-key"]
assert key not in open("/proc/self/cmdline").read()
print("its key is", key, flush=True)
if "VLLM_API_KEY" in os.environ:
    from realsys.serving.api import http

    class Private(socket.socket):
        def getsockname(self):
            return "127.0.0.1", 0

    assert os.stat(os.path.dirname(flags["--uds"])).st_mode & 0o077 == 0
    (listener := Private(socket.AF_UNIX)).bind(flags["--uds"])
    http.bind = lambda *args: listener
model = flags.get("serve") or flags["--model-path"]
sleep = Engine.sleep
Engine.sleep = lambda *args: print("falls asleep", flush=True) or sleep(*args)
exec(os.environ.get("MORE", ""))
main(["serve", model, "--port", flags["--port"], "--dtype", flags["--dtype"], "--api-key", key])
"""
MODULES = {"vllm": "vllm/entrypoints/cli/main.py", "sglang": "sglang/launch_server.py"}
# Before an update's third bucket, it kills the process that the file `kill` names, or with 0 itself.
KILLING = """
import contextlib, pathlib
from realsys.serving.api.updates import Updates
from realsys.weights.transports.process_group import WeightUpdateGroup

begin, broadcast, buckets = Updates.begin, WeightUpdateGroup._broadcast, []

def killing(*args):
    buckets.append(None)
    if len(buckets) == 3:
        with contextlib.suppress(FileNotFoundError):  # of several servers, the first to rename it
            order = pathlib.Path(os.environ["KILL"])
            os.kill(int(order.rename(order.with_name("killed")).read_text()) or os.getpid(), 9)
    broadcast(*args)

Updates.begin, WeightUpdateGroup._broadcast = lambda self: buckets.clear() or begin(self), killing
Updates.from_folder = None
"""
SMALL_BUCKETS = """
from realsys.weights import buckets
from realsys_workers.model_worker import ModelWorker

buckets.BUCKET_BYTES = 20_000
"""


def stand_in(folder, backend, **env):
    (path := folder / "site" / MODULES[backend]).parent.mkdir(parents=True)
    path.write_text(STAND_IN)
    (folder / "site" / "vllm-1.dist-info").mkdir()
    return {"backend": backend, "args": "--mine 'a b'", "env": {"PYTHONPATH": str(folder / "site"), **env}}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "servers"), [("sglang", 3), ("vllm", 1)])
def test_two_ranks_broadcast_experts_through_a_kill_on_each_side(tmp_path, backend, servers):
    server = stand_in(tmp_path, backend, MORE=KILLING, KILL=str(tmp_path / "kill")) | {"updates": "broadcast"}
    (tmp_path / "ranks.py").write_text(SMALL_BUCKETS)
    workers = {"model_worker": {"count": 2, "class": "ranks.py:ModelWorker"}, "generation_server": servers}
    model, trainer = save_family(tmp_path / "model", "deepseek_v3"), {"steps": 1000}

    def kill_in_mid_update(pid, lost):
        """Returns the workers that were replaced."""
        before = {name: each["pid"] for name, each in run.workers().items()}
        (tmp_path / "order").write_text(str(pid))
        (tmp_path / "order").rename(tmp_path / "kill")

        def replaced():
            now = run.workers().items()
            return {name for name, each in now if each["pid"] != before[name] and each["state"] == "RUNNING"}

        run.wait_until(lambda: any(name.startswith(lost) for name in replaced()))
        run.advance(4)
        return replaced()

    config = write_task(tmp_path, model, server=server, workers=workers, trainer=trainer, checkpoint={"every": 2})
    with Run(config) as run:
        run.reach(3)
        assert len(kill_in_mid_update(0, "generation_server")) == 1
        assert "model_worker/1" in kill_in_mid_update(run.workers()["model_worker/0"]["pid"], "generation_server")
        run.process.send_signal(signal.SIGINT)
        run.process.wait(60)
    assert "is sent folders" not in run.output
    assert max(line["logprob_gap"] for line in run.metrics[:-1]) < 1e-4  # the last version may not have been sent


@pytest.mark.parametrize("backend", ["sglang", pytest.param("vllm", marks=pytest.mark.slow)])
def test_an_owned_server_is_started_updated_and_replaced_when_it_dies(tmp_path, tiny_model, backend):
    server = stand_in(tmp_path, backend)
    network = {"weights": "network" if backend == "sglang" else "auto"}
    # vLLM's steps are enough to be going still when it is killed.
    trainer = {"steps": 30, "lora": True} if backend == "vllm" else {"steps": 6}
    config = write_task(tmp_path, tiny_model, server=server, network=network, colocate=True, trainer=trainer)
    with Run(config) as run:
        run.reach(2)
        if backend == "vllm":
            children = psutil.Process(run.workers()["generation_server/0"]["pid"]).children()
            (child,) = (each for each in children if "--mine" in each.cmdline())
            os.kill(child.pid, signal.SIGKILL)
        run.finish()
    assert ("generation_server/0 failed and will be restarted" in run.output) == (backend == "vllm")
    assert ("is sent merged weights" in run.output) == (backend == "vllm")
    check_history(run, 64, 4, 2)
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    log = (tmp_path / "run" / "logs" / f"{backend}_0.log").read_text()
    assert log.count("falls asleep") >= 6 and "its key is (hidden)" in log


@pytest.mark.parametrize(
    ("backend", "width", "sleep"),
    [("vllm", "--tensor-parallel-size", "--enable-sleep-mode"), ("sglang", "--tp-size", "--enable-weights-cpu-backup")],
)
def test_an_owned_server_is_told_its_devices_and_whether_it_will_sleep(tmp_path, monkeypatch, backend, width, sleep):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    run = load_config(write_task(tmp_path, "model"), [f"server.backend={backend}", "server.tensor_parallel=2"])
    job = Job(run=run, model_folder="", weights_folder="", digests={}, colocated_servers=1)
    server = ServerPlan(kv_cache_tokens=4096, context=2048, static_bytes=6e9, cache_bytes=2e9, working_bytes=3e9)
    plan, gpu = Plan(dtype="bfloat16", prompt_tokens=9, server=server), Memory(20e9, 24e9, True)
    (tmp_path / "config.json").write_text('{"vision_config": {}}')
    (first, env), (second, _) = (
        command_line(job, index, str(tmp_path), plan, gpu, 1, "key", "socket") for index in (0, 1)
    )
    planned = {
        "vllm": {"--gpu-memory-utilization": str(9 / 24), "--max-model-len": "2048"},
        "sglang": {"--mem-fraction-static": str(6 / 20), "--context-length": "2048"},
    }[backend]
    assert {flag: second[second.index(flag) + 1] for flag in planned} == planned
    # Beside a trainer, a share of the GPU would depend on which of the two starts faster.
    flag, least = {"vllm": ("--kv-cache-memory-bytes", 2e9), "sglang": ("--max-total-tokens", 4096)}[backend]
    assert least < int(first[first.index(flag) + 1]) < 1.2 * least and flag not in second
    assert first[first.index(width) + 1] == "2" and sorted(env["CUDA_VISIBLE_DEVICES"].split(",")) == ["4", "5"]
    assert sleep in first and sleep not in second and ("--limit-mm-per-prompt" in first) == (backend == "vllm")
    argv, env = command_line(job, 1, str(tmp_path), plan, gpu, 1, "key", "socket", broadcasts_on="127.0.0.1")
    assert ("--weight-transfer-config" in argv) == (backend == "vllm") and env["NCCL_CUMEM_ENABLE"] == "0"


def untied():
    config = make_model().config
    config.tie_word_embeddings = False
    return type(make_model())(config).eval()


@pytest.mark.slow
def test_an_adopted_server_that_keeps_its_old_head_is_found_out(tmp_path, tiny_model):
    with Served(untied()) as server:
        config = write_task(tmp_path, tiny_model, server={"backend": "vllm", "urls": [server.url]})
        prepare = server.engine.prepare
        server.engine.prepare = lambda new: prepare({k: v for k, v in new.items() if "head" not in k})
        assert "goes on with the old" in train(config, code=1).output
        assert not list((tmp_path / "run").glob("server_*"))
        server.engine.prepare = prepare
        untied().save_pretrained(model := tmp_path / "untied")
        make_tokenizer().save_pretrained(model)
        shutil.rmtree(tmp_path / "run")
        check_history(run := train(config, f"model={model}", "server.updates=broadcast"), 64, 4, 2)
        assert "is sent folders" not in run.output and server.engine.version == 4


def test_a_backend_that_is_not_installed_says_so(tmp_path, tiny_model):
    assert "server.python" in train(write_task(tmp_path, tiny_model, server={"backend": "sglang"}), code=2).output


@pytest.mark.parametrize(
    ("overrides", "word"),
    [
        (["server.backend=vllm", "sampling.top_p=0.9"], "top_p"),
        (["server.backend=sglang", "sampling.regex=a+"], "sampling.regex"),
        (["server.urls=127.0.0.1:1"], "server.backend"),
        (["server.backend=vllm", "server.kv_cache_tokens=999"], "kv_cache_tokens"),
        (["server.backend=vllm", "server.urls=127.0.0.1:1", "workers.generation_server=2"], "server.urls"),
    ],
)
def test_what_a_backend_can_t_honour_is_refused(tmp_path, overrides, word):
    with pytest.raises(ConfigError, match=word):
        load_config(write_task(tmp_path, "model"), overrides)
