"""Installs other projects' real programs, and runs realsys against them.

python benchmarks/real_peers.py clients                 their clients, against `realsys serve`
python benchmarks/real_peers.py vllm [key=value ...]    the quickstart on vLLM, which is killed after step 10
python benchmarks/real_peers.py vllm-checks [NAME ...]  updates, kept requests, LoRA and exports, on tiny models
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

import real_vllm
from peer_env import OFFLINE, ROOT, go_offline, peer_python, vllm_python, vllm_torchvision
from realsys.models.source import find_model

sys.path.append(str(ROOT / "tests"))
from support.runs import lines
from support.serving import agree, byte_model, byte_tokenizer

KILL_AFTER_STEP = 10
AREAL_NEEDS = """torch transformers numpy aiohttp ray requests uvloop pybase64 httpx colorlog tenacity flask lark
omegaconf==2.4.0.dev2 hydra-core==1.4.0.dev1 numba orjson pydantic einops aiofiles openai psutil pillow"""


def clients() -> dict[str, tuple[str, str]]:
    areal = peer_python("areal", *AREAL_NEEDS.split(), without_deps=("areal==1.0.4", "torchdata"))
    return {
        "openai": (sys.executable, "with_openai.py"),
        "TRL 0.22.2": (peer_python("trl-0.22", "torch", "trl==0.22.2", "requests"), "with_trl.py"),
        "TRL, current": (peer_python("trl-current", "torch", "trl", "requests"), "with_trl.py"),
        "AReaL 1.0.4": (areal, "with_areal.py"),
    }


def check_clients(folder: Path) -> None:
    """Each client writes what it was given, which must be what transformers computes for the version on each token."""
    models, tokenizer = [byte_model(seed) for seed in range(3)], byte_tokenizer()
    for number, model in enumerate(models):
        model.save_pretrained(folder / str(number))
        tokenizer.save_pretrained(folder / str(number))
    serve = [sys.executable, "-m", "realsys", "serve", folder / "0", "--port", "0", "--dtype", "float32"]
    for name, (python, script) in clients().items():
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                url, result = server.stdout.readline().split()[-1], folder / f"{name}.json"
                argv = [python, ROOT / "benchmarks/clients" / script, url, result, *(folder / n for n in "012")]
                subprocess.run(argv, check=True, timeout=300, cwd=folder)
            finally:
                server.terminate()
        rows = json.loads(result.read_text())
        for prompt, ids, logprobs, versions in rows:
            prompt, start = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, 0
            for version, run in itertools.groupby(versions):
                end = start + len(list(run))
                if logprobs:
                    assert agree(logprobs[start:end], models[version], prompt + ids[:start], ids[start:end])
                else:
                    logits = models[0](torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
                    assert logits.argmax(-1).tolist() == ids
                start = end
        versions = sorted({version for row in rows for version in row[3]})
        print(f"ok  {name}: {sum(len(row[1]) for row in rows)} tokens of versions {versions} agree with transformers")


def vllm_settings() -> dict[str, Any]:
    python = vllm_python()
    env = {"LD_PRELOAD": str(Path(python).parents[1] / "lib/libiomp5.so"), "DO_NOT_TRACK": "1"}
    env |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # the model runs in the engine's process, and not in a third
    return {"backend": "vllm", "python": python, "args": "--enforce-eager", "env": env}


def train_on_vllm(folder: Path, overrides: list[str]) -> None:
    server = vllm_settings() | {"max_context": 512}
    settings = [f"model={find_model('HuggingFaceTB/SmolLM2-135M-Instruct')}", f"server={json.dumps(server)}"]
    train = [
        sys.executable,
        "-m",
        "realsys",
        "train",
        ROOT / "examples/sums.yaml",
        "dtype=float32",
        f"run_dir={folder / 'run'}",
    ]
    with subprocess.Popen([*OFFLINE, *train, *settings, *overrides]) as run:
        while not any(line["step"] >= KILL_AFTER_STEP for line in lines(folder / "run/metrics.jsonl")):
            assert run.poll() is None, "the run ended before vLLM could be killed"
            time.sleep(0.5)
        children = psutil.Process(run.pid).children(recursive=True)
        (vllm,) = (each for each in children if "--logprobs-mode" in each.cmdline())
        vllm.kill()
        print(f"sent SIGKILL to vLLM, process {vllm.pid}", flush=True)
    assert run.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["clients", "vllm", "vllm-checks"])
    parser.add_argument("rest", nargs="*")
    args = parser.parse_args()
    if args.what != "vllm":
        clients() if args.what == "clients" else vllm_torchvision()  # installed while there is a network
        go_offline()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        if args.what == "clients":
            check_clients(Path(scratch))
        elif args.what == "vllm":
            train_on_vllm(Path(scratch), args.rest)
        else:
            real_vllm.check(Path(scratch), vllm_settings(), args.rest)
