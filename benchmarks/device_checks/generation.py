"""Workload G through `realsys serve` and through `generate`, in turn. Then that server's updates and sleep."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import urllib.request
from pathlib import Path

import torch

import realsys
from device_checks import plain
from device_checks.figures import record, record_speed
from device_checks.workload import NEW_TOKENS, ON_CARD, SAMPLES, model_folder, prompts, seconds

PROMPTS, ROUNDS = (8, 3) if ON_CARD else (2, 1)


def main(scratch: Path, device: torch.device) -> None:
    env, folder = dict(os.environ), model_folder(scratch)
    if apart := torch.cuda.device_count() > 1:  # NCCL needs a GPU on each side
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    argv = [sys.executable, "-m", "realsys", "serve", folder, "--port", "0", "--kv-cache-tokens", "65536"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            model = plain.load(folder)
            plain.generate(model, prompts(PROMPTS, 0))
            url = server.stdout.readline().split()[-1]
            _time(url, model)
            _update_and_sleep(url, model, "nccl" if apart else "gloo")
        finally:
            server.terminate()


def _ask(url: str, batch: list[list[int]]) -> list[dict]:
    settings = {"n": SAMPLES, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    body = json.dumps({"input_ids": batch, "sampling_params": settings, "return_logprob": True}).encode()
    with urllib.request.urlopen(f"{url}/generate", body, timeout=300) as reply:
        answers = json.load(reply)
    counts = [len(answer["meta_info"]["output_token_logprobs"]) for answer in answers]
    assert counts == [NEW_TOKENS] * len(batch) * SAMPLES
    return answers


def _time(url: str, model: torch.nn.Module) -> None:
    answer = _ask(url, first := prompts(PROMPTS, 0))[0]
    with torch.no_grad():
        logits = model(torch.tensor([first[0] + answer["output_ids"]], device=model.device)).logits[0]
    expected = logits[-NEW_TOKENS - 1 : -1].float().log_softmax(-1)[range(NEW_TOKENS), answer["output_ids"]].cpu()
    gap = (expected - torch.tensor([each[0] for each in answer["meta_info"]["output_token_logprobs"]])).abs().mean()
    record("mean gap between the server's log-probabilities and transformers'", float(gap))
    assert gap < 0.1
    batches = [prompts(PROMPTS, seed) for seed in range(1, ROUNDS + 1)]
    rounds = [(seconds(plain.generate, model, batch), seconds(_ask, url, batch)) for batch in batches]
    theirs, ours = ([PROMPTS * SAMPLES * NEW_TOKENS / each for each in side] for side in zip(*rounds, strict=True))
    record_speed("generate", statistics.median(theirs), "tokens/s")
    record_speed("realsys serve", statistics.median(ours), "tokens/s")
    record_speed("realsys serve against generate", statistics.median(ours) / statistics.median(theirs), "x")


def _update_and_sleep(url: str, model: torch.nn.Module, backend: str) -> None:
    async def answer() -> list[int]:
        request = realsys.LLMRequest(input_ids=[5, 6], gconfig={"max_new_tokens": 16}, seed=0)
        return (await client.agenerate(request)).output_tokens

    client = realsys.make_client("builtin", url)
    expected = asyncio.run(answer())
    asyncio.run(client.ainit_weight_update_group(backend))
    record_speed(f"an update over {backend}", seconds(asyncio.run, client.aupdate_weights_from_distributed(model)), "s")
    urllib.request.urlopen(f"{url}/sleep", b"").close()
    urllib.request.urlopen(f"{url}/wake_up", b"").close()
    assert asyncio.run(answer()) == expected
    client.close()
