"""Tiny models in the server and the trainer, against plain transformers in float32 on the CPU.

In bfloat16 the bound is twice the error that plain transformers makes in it.
"""

import functools
import random
from pathlib import Path

import torch
from torch import Tensor

from device_checks.figures import MODE
from device_checks.workload import run_all
from realsys.models.loading import load_model
from realsys.rollout.episode import Sample
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from realsys.training.packing import Item
from realsys.training.policy import Policy
from support import tiny
from support.families import FAMILIES

COUNT, ANSWER = (17, 4) if MODE == "simulated" else (32, 40)  # sequences, and the most tokens of an answer
_QWEN3, _CPU = tiny.ARCHITECTURES["qwen3"][1], torch.device("cpu")
tiny.ARCHITECTURES |= {
    "odd-heads": ("qwen3", {**_QWEN3, "head_dim": 12}),
    "experts": ("qwen3_moe", {**_QWEN3, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "delta-rule": ("qwen3_5_text", _QWEN3 | FAMILIES["qwen3_5_text"].settings),
    "mamba-2": ("bamba", _QWEN3 | FAMILIES["bamba"].settings),
}


def float32(scratch: Path, device: torch.device) -> None:
    check(scratch, device, torch.float32)


def bfloat16(scratch: Path, device: torch.device) -> None:
    check(scratch, device, torch.bfloat16)


def check(scratch: Path, device: torch.device, dtype: torch.dtype) -> None:
    run_all({name: functools.partial(_check, scratch, device, dtype, name) for name in tiny.ARCHITECTURES})


def _check(scratch: Path, device: torch.device, dtype: torch.dtype, name: str) -> None:
    old, new = (tiny.save_model(scratch / f"{name}-{seed}", name, seed) for seed in (1, 0))
    engine = Engine(load_model(old, dtype, _CPU), device=device, kv_cache_tokens=1024, max_running=32)
    sequences = _generate(engine, load_model(new, dtype, _CPU))
    exact, rounded = (_plainly(load_model(new, each, _CPU), sequences) for each in (torch.float32, dtype))
    served = torch.tensor([logprob for each in sequences for logprob in each.logprobs])
    errors = _errors(served, *_train(Policy(new, dtype, device), sequences), exact)
    bounds = [max(1e-4, 2 * error) for error in _errors(rounded[0], *rounded, exact)]
    shown = "server {:.1e}, trainer {:.1e}, gradient {:.1e}".format(*errors)
    print(f"{name:15} {dtype}: {shown}", flush=True)
    assert all(error < bound for error, bound in zip(errors, bounds, strict=True)), (name, bounds)
    assert dtype is not torch.float32 or (served - exact[0]).abs().max() < 1e-4


def _generate(engine: Engine, new: torch.nn.Module) -> list[Sequence]:
    """Sequences that join and leave, after a swap of weights and across sleeps. Some find their beginning cached."""
    engine.submit(Sequence([5, 6], 3))
    while engine.busy:
        engine.step()
    engine.swap({name: each.detach() for name, each in new.named_parameters()}, 1)
    rng = random.Random(0)
    text = rng.choices(range(len(tiny.WORDS)), k=70)
    sequences = [
        Sequence(text[: rng.choice((1, 3, 16, 17, 32, 70))], rng.randint(1, ANSWER), seed=n) for n in range(COUNT)
    ]
    for number, sequence in enumerate(sequences):
        engine.submit(sequence)
        engine.step()
        if parts := {8: ["weights"], 16: ["kv_cache", "weights"]}.get(number):
            engine.sleep(parts)
            for part in parts:
                engine.wake([part])
    while engine.busy:
        engine.step()
    assert all(sequence.finish == "length" for sequence in sequences)
    return sequences


def _train(policy: Policy, sequences: list[Sequence]) -> tuple[Tensor, Tensor]:
    items = [Item(Sample(s.prompt, s.output, [1] * len(s.output), s.logprobs, s.versions, "length")) for s in sequences]
    found = {}
    for batch in policy.micro_batches(items, 400):
        logprobs = policy.logprobs(batch, 1.0)[0]
        logprobs.sum().backward()
        parts = logprobs.detach().cpu().split([len(item.sample.output_ids) for item in batch.items])
        found.update(zip(map(id, batch.items), parts, strict=True))
    return torch.cat([found[id(item)] for item in items]), _gradient(policy.master)


def _plainly(model: torch.nn.Module, sequences: list[Sequence]) -> tuple[Tensor, Tensor]:
    logprobs = torch.cat([tiny.plain_logprobs(model, each.prompt, each.output) for each in sequences])
    logprobs.sum().backward()
    return logprobs.detach().float(), _gradient(model)


def _gradient(model: torch.nn.Module) -> Tensor:
    return torch.cat([each.grad.flatten() for each in model.parameters()]).float().cpu()


def _errors(served: Tensor, trained: Tensor, gradient: Tensor, exact: tuple[Tensor, Tensor]) -> list[float]:
    gaps = [float((logprobs - exact[0]).abs().mean()) for logprobs in (served, trained)]
    return [*gaps, float((gradient - exact[1]).norm() / exact[1].norm())]
