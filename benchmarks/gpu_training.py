"""What a training pass costs beyond its matrix products, counted on a simulated GPU. Nothing is timed.

An operator costs the larger of its FLOPs at an H100's 700 TFLOP/s and its bytes at 3 TB/s. Attention is left out.
"""

import collections
import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from gpu_memory import CUDA, QWEN25_7B, QWEN25_15B, simulate, without_weights
from harness import print_table
from realsys import config
from realsys.models.head import Head
from realsys.rollout.episode import Sample
from realsys.training.logprobs import chosen_logprobs
from realsys.training.packing import Item, pack
from realsys.training.policy import Policy
from support.simulated_cuda import operators
from support.simulated_cuda.card import tensors_in

FLOPS, BANDWIDTH = 7e14, 3e12


@contextlib.contextmanager
def counted() -> Iterator[collections.Counter[str]]:
    """Yields the cost of all operators under "all", and that of the products' arithmetic under "products"."""
    costs, compute = collections.Counter[str](), operators.compute

    def count(op: Any, args: Any, options: dict[str, Any]) -> Any:
        result, name = compute(op, args, options), op.overloadpacket.__name__
        if "empty" not in name and "attention" not in name:
            a, b = tensors_in(args)[-2:] if name in ("mm", "addmm", "addmm_") else (None, None)
            arithmetic = 0 if a is None else 2 * a.numel() * b.shape[1] / FLOPS
            costs.update(products=arithmetic, all=max(arithmetic, _bytes_moved(name, args, result) / BANDWIDTH))
        return result

    with mock.patch.object(operators, "compute", count):
        yield costs


def _bytes_moved(name: str, args: Any, result: Any) -> int:
    given, returned = (
        [min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors_in(each)] for each in (args, result)
    )
    if name in ("gather", "index", "index_select", "embedding"):  # they read only what they return
        return 2 * sum(returned)
    if name in ("scatter_", "scatter_add_", "index_add_"):  # they touch only the rows that they are given
        return 3 * given[-1]
    if name == "swiglu_backward":  # it overwrites what it reads
        return 2 * sum(given)
    return sum(given) + sum(returned)


def head(tokens: int) -> dict[str, float]:
    """The 1.5B model's head alone, against the three products of a forward and a backward pass."""
    vocabulary, width = QWEN25_15B["vocab_size"], QWEN25_15B["hidden_size"]
    with simulate(numbers=False) as card:
        options = {"dtype": torch.bfloat16, "device": CUDA, "requires_grad": True}
        hidden, weight = torch.empty(tokens, width, **options), torch.empty(vocabulary, width, **options)
        targets, total = torch.empty(tokens, dtype=torch.long, device=CUDA), torch.empty(weight.shape, device=CUDA)
        chosen_logprobs(hidden[:1], Head(weight), targets[:1], 0.7, total=total)[0].sum().backward()  # the trials
        card.reset_counts()
        before = card.used
        with counted() as costs:
            chosen_logprobs(hidden, Head(weight), targets, 0.7, total=total)[0].sum().backward()
        return _row(costs["all"] / (6 * tokens * width * vocabulary / FLOPS), card, before)


def whole_pass(model: dict[str, Any], prompt: int, answers: list[int], **settings: Any) -> dict[str, float]:
    """One micro-batch, forward and back, against the products that it makes."""
    with tempfile.TemporaryDirectory() as folder, simulate(numbers=False) as card, without_weights():
        transformers.AutoConfig.for_model(**model).save_pretrained(folder)
        policy = Policy(folder, torch.bfloat16, CUDA, config.TrainerConfig(**settings))
        # Each answer has tokens of its own, since the prefix tree would compute equal answers only once.
        samples = [Sample([1] * prompt, [token] * n, [1] * n, [], [], "stop") for token, n in enumerate(answers)]
        (batch,) = pack([Item(sample) for sample in samples], 1 << 20)
        card.reset_counts()
        before = card.used
        with counted() as costs:
            policy.logprobs(batch, 0.7)[0].sum().backward()
        return _row(costs["all"] / costs["products"], card, before)


def _row(ratio: float, card: Any, before: int) -> dict[str, float]:
    counts = {"launches": card.launches.total(), "blocking copies": card.blocking.total()}
    return {"cost / products": round(ratio, 2), "peak GB": round((card.peak - before) / 1e9, 1)} | counts


def main() -> None:
    rows = {f"1.5B's head, {tokens} tokens": head(tokens) for tokens in (2048, 8192, 16384)}
    rows["1.5B, 8 answers of 1k tokens"] = whole_pass(QWEN25_15B, 192, [1000] * 8, activation_checkpointing=False)
    rows["7B with LoRA, 16k tokens"] = whole_pass(QWEN25_7B, 384, [16000], lora=True, activation_checkpointing=True)
    print_table(rows)


if __name__ == "__main__":
    main()
