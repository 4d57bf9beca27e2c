"""Checks and times generation, training, a run and the server on this machine's GPU or CPU. It downloads nothing."""

import asyncio
import json
import operator
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import torch
import transformers

import realsys
from realsys.models.loading import choose_device, load_model
from realsys.rollout.episode import Episode, Sample
from realsys.runs import config
from realsys.serving.engine import Engine
from realsys.serving.sequence import Sequence
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import tiny

SMOLLM2_135M = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)


def generate_and_train(folder: str, dtype: torch.dtype, device: torch.device, tokens: int) -> tuple[list, dict]:
    """4 prompts x 8 samples. The second round is the one that is timed."""
    engine = Engine(load_model(folder, dtype, device), kv_cache_tokens=8192)
    trainer = Trainer(Policy(folder, dtype, device), config.Trainer(lr=0), 1.0)
    for _ in range(2):
        sequences = [Sequence([(n // 8 + 3 * i) % 32 for i in range(40)], tokens, seed=n) for n in range(32)]
        started = time.monotonic()
        engine.waiting.extend(sequences)
        while engine.busy:
            engine.step()
        generated = time.monotonic()
        samples = [Sample(s.prompt, s.output, [1] * tokens, s.logprobs, s.versions, "length") for s in sequences]
        work = trainer.step([[Episode([samples[n + i]], i) for i in range(8)] for n in range(0, 32, 8)])
        try:
            while True:
                next(work)
        except StopIteration as end:
            metrics = end.value
        trainer.policy.score([1, 2])  # waits for the device
    return sequences, metrics | {"generate": generated - started, "train": time.monotonic() - generated}


def serve(folder: Path, device: torch.device) -> None:
    """Updates and sleep. NCCL needs a GPU on each side, so with fewer the group is gloo's."""

    def used() -> float:
        """On a GPU, all that is taken there."""
        if device.type == "cuda":
            return operator.sub(*reversed(torch.cuda.mem_get_info(device))) / 1e6
        return psutil.Process(server.pid).memory_info().rss / 1e6

    async def answer() -> list[int]:
        request = realsys.LLMRequest(input_ids=[5, 6], gconfig={"max_new_tokens": 16}, seed=0)
        return (await client.agenerate(request)).output_tokens

    tiny.make_tokenizer().save_pretrained(folder)
    backend, model = (
        "nccl" if torch.cuda.device_count() > 1 else "gloo",
        load_model(str(folder), torch.bfloat16, device),
    )
    env = (
        {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]}
        if backend == "nccl"
        else {}
    )
    argv = [sys.executable, "-m", "realsys", "serve", folder, "--port", "0", "--dtype", "bfloat16"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, env=os.environ | env) as server:
        try:
            client = realsys.make_client("builtin", url := server.stdout.readline().split()[-1])
            expected = asyncio.run(answer())
            asyncio.run(client.ainit_weight_update_group(backend))
            started = time.monotonic()
            asyncio.run(client.aupdate_weights_from_distributed(model))
            print(f"an update over {backend} takes {time.monotonic() - started:.2f} s")
            device = torch.device("cuda", 1) if backend == "nccl" else device  # the server's
            awake = used()
            urllib.request.urlopen(f"{url}/sleep", b"").close()
            print(f"sleep frees {awake - used():.0f} MB; the weights have {2 * model.num_parameters() / 1e6:.0f}")
            assert awake - used() > 1.8 * model.num_parameters() / 1e6
            urllib.request.urlopen(f"{url}/wake_up", b"").close()
            assert asyncio.run(answer()) == expected
            client.close()
        finally:
            server.terminate()


def main(scratch: Path) -> None:
    device, gap = choose_device(0), "sampling/sampling_logp_difference/mean"
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", f"with torch {torch.__version__}")
    for name in tiny.ARCHITECTURES:
        sequences, metrics = generate_and_train(tiny.save_model(scratch / name, name), torch.float32, device, 20)
        plain = tiny.make_model(name).requires_grad_(False)
        worst = max(
            (tiny.plain_logprobs(plain, s.prompt, s.output) - torch.tensor(s.logprobs)).abs().max() for s in sequences
        )
        print(f"{name:16} server against transformers {worst:.1e}, against the trainer {metrics[gap]:.1e}")
        assert worst < 1e-4 and metrics[gap] < 1e-4
    task = tiny.write_task(scratch, str(scratch / "llama"), dtype="auto", trainer={"steps": 60, "batch_size": 8})
    rewards = [json.loads(line)["reward"] for line in (realsys.train(task) / "metrics.jsonl").read_text().splitlines()]
    assert rewards[-1] > rewards[0] + 0.3, "the tiny model did not learn"
    transformers.LlamaForCausalLM(SMOLLM2_135M).save_pretrained(scratch / "135M")
    _, metrics = generate_and_train(str(scratch / "135M"), torch.bfloat16, device, 128)
    print(
        f"135M in bfloat16, 4,096 tokens: generated in {metrics['generate']:.2f} s, trained in {metrics['train']:.2f} s"
    )
    assert metrics[gap] < 0.1
    serve(scratch / "135M", device)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
