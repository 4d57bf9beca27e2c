"""The memory plan's estimate, against the peak of the real trainer and engine on a simulated GPU. It needs no GPU.

The simulated card computes nothing, so models of real sizes take seconds. It counts the bytes of tensors and of the
driver's allocations, and runs out at the card's size. It has no CUDA context and no fragmentation, so the plan's
reserve for those is left out of the comparison.

Each case generates at full batch, and then twice sleeps, trains on its largest pass, publishes, wakes and updates. A
step's estimate has room for a trunk, which these passes don't use. The hybrids run without their makers' kernels.
"""

import argparse
import contextlib
import gc
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from harness import print_table
from realsys.config import RunConfig
from realsys.config.plan import Plan
from realsys.control.security import Secret
from realsys.launch.hardware import Memory
from realsys.memory import estimate
from realsys.memory.entry_points import engine_options
from realsys.memory.report import checked_plan
from realsys.memory.workload import Workload, run_workload
from realsys.models.outline import outline
from realsys.rollout.episode import Episode, Sample
from realsys.serving.engine import Engine, opening
from realsys.serving.engine.sequence import Sequence
from realsys.serving.engine.sleep import PARTS
from realsys.training import network
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer
from realsys.weights.sync import Publisher

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.simulated_cuda import CUDA, Card, simulate

PROMPT = 384
PROBE = list(range(16))


def _config(
    kind: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **others: Any
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32768}
    return {"model_type": kind, "vocab_size": 151936, "tie_word_embeddings": True} | sizes | others


QWEN3_06B = _config("qwen3", 28, 1024, 3072, 16, 8, head_dim=128, max_position_embeddings=40960)
QWEN25_15B = _config("qwen2", 28, 1536, 8960, 12, 2)
QWEN25_3B = _config("qwen2", 36, 2048, 11008, 16, 2)
QWEN25_7B = _config("qwen2", 28, 3584, 18944, 28, 4, vocab_size=152064, tie_word_embeddings=False)
QWEN25_32B = _config("qwen2", 64, 5120, 27648, 40, 8, vocab_size=152064, tie_word_embeddings=False)
LLAMA32_1B = _config("llama", 16, 2048, 8192, 32, 8, vocab_size=128256, max_position_embeddings=131072)
PHI3_MINI = _config("phi3", 32, 3072, 8192, 32, 32, vocab_size=32064, tie_word_embeddings=False, pad_token_id=0)
QWEN35_4B = _config("qwen3_5_text", 4, 2560, 9216, 16, 4, vocab_size=16384)
GRANITE4_1B = _config("granitemoehybrid", 4, 1536, 4096, 12, 4, vocab_size=16384, shared_intermediate_size=4096)
GRANITE4_1B |= {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 48, "mamba_d_state": 128}
GRANITE4_1B |= {"layer_types": ["mamba"] * 3 + ["attention"]}
OLMOE = _config("olmoe", 16, 2048, 1024, 16, 16, vocab_size=50304, tie_word_embeddings=False, num_experts=64)
QWEN3_30B = _config("qwen3_moe", 4, 2048, 6144, 32, 4, head_dim=128, tie_word_embeddings=False, num_experts=128)


class Case(NamedTuple):
    model: dict[str, Any]  # its config.json
    gb: float  # of the card
    settings: dict[str, Any] = {}  # of the run, beside the defaults
    trains: bool = True  # whether the trainer takes turns with the server on this card


_16K = {"sampling": {"max_new_tokens": 16384 - PROMPT}}
CASES = {
    "0.6B colocated on 24 GB": Case(QWEN3_06B, 24),
    "1.5B colocated with 16k-token samples": Case(QWEN25_15B, 80, _16K),
    "3B colocated with 16k-token samples": Case(QWEN25_3B, 80, _16K),
    "7B colocated with LoRA": Case(QWEN25_7B, 80, {"trainer": {"lora": True}}),
    "7B server": Case(QWEN25_7B, 80, _16K, trains=False),  # with answers so long that the cache takes all the room
}
HELD_OUT = {  # no constant of the estimate was fitted to these
    "OLMoE with LoRA on 80 GB": Case(OLMOE, 80, {"trainer": {"lora": True}}),
    "Four layers of Qwen3-30B-A3B on 80 GB": Case(QWEN3_30B, 80),
    "Llama 1B with PPO and a KL on 80 GB": Case(
        LLAMA32_1B, 80, {"trainer": {"algorithm": "ppo", "kl_coef": 0.01}, "sampling": {"max_new_tokens": 2048}}
    ),
    "Phi-3 mini with LoRA and 8k-token answers on 40 GB": Case(
        PHI3_MINI, 40, {"trainer": {"lora": True}, "sampling": {"max_new_tokens": 8192}}
    ),
}
_SHORT_PASSES = {"trainer": {"micro_batch_tokens": 4096}}
HYBRIDS = {  # torch's scans launch so many kernels that the simulation of a whole model would take too long
    "4 layers of Qwen3.5-4B": Case(QWEN35_4B, 80, _SHORT_PASSES),
    "4 layers of Granite 4 1B": Case(GRANITE4_1B, 80, _SHORT_PASSES),
}


def measure(cases: dict[str, Case] = CASES) -> dict[str, dict[str, float]]:
    """`peak_gb` and `estimate_gb`, each by case."""
    found = {name: meter(case) for name, case in cases.items()}
    return {key: {name: row[key] for name, row in found.items()} for key in ("peak_gb", "estimate_gb")}


def meter(case: Case) -> dict[str, float]:
    """The plan's choices; and the estimate and the peak of the whole, of a step's activations and of the server's
    working memory. A cache that takes what is left would make any total look right."""
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**case.model).save_pretrained(folder)
        run = RunConfig.model_validate({"model": folder, "data": {"train": "-"}, "reward": "math"} | case.settings)
        size, trains = int(case.gb * 1e9), int(case.trains)
        device = estimate.Device(
            "the GPU", True, Memory(size, size, True), ranks=trains, servers=1, colocated_servers=trains
        )
        work = run_workload(run, outline(folder), "bfloat16", PROMPT)
        outcome, _ = checked_plan(work, [device])
        with simulate(memory=size, numbers=False) as card, without_weights(), contextlib.ExitStack() as owned:
            peaks = _exercise(card, run.with_plan(outcome.plan), outcome.plan, work, owned)
    gc.collect()
    plan, (need,) = outcome.plan, outcome.needs
    assert plan.server
    row: dict[str, float] = {"kv_cache_tokens": plan.server.kv_cache_tokens}
    row |= {"estimate_gb": need.estimate / 1e9, "peak_gb": peaks["whole"] / 1e9, "reserve_gb": need.reserve / 1e9}
    row |= {"working_estimate_gb": estimate.server_working(work)[0] / 1e9, "working_peak_gb": peaks["working"] / 1e9}
    if plan.trainer:
        activations = estimate.activations(work, True, estimate.PlannedSettings(plan.trainer, outcome.longest, 0))
        row |= plan.trainer.model_dump() | {"step_estimate_gb": activations / 1e9, "step_peak_gb": peaks["step"] / 1e9}
    return row


def _exercise(card: Card, run: RunConfig, plan: Plan, work: Workload, owned: contextlib.ExitStack) -> dict[str, float]:
    """Start and generate; then twice sleep, train, publish, wake and update. The second step has Adam's state."""
    options = engine_options(plan, run.server)
    engine, adapter = opening.open_engine(run.model, plan.dtype, owned, trainer=run.trainer, **options)
    _generate(engine, run)
    engine.probe(PROBE)
    cache = sum(estimate.server_cache(work, options["kv_cache_tokens"]).values())
    peaks = {"working": card.peak - sum(each.nbytes for each in engine.model.parameters()) - cache, "whole": card.peak}
    if plan.trainer:
        policy = Policy(run.model, torch.bfloat16, CUDA, run.trainer)
        trainer = Trainer(policy, run.trainer, {"train": run.sampling})
        publisher = Publisher(run.model, Secret.for_new_run(Path(run.model)), "127.0.0.1", on_gpu=True)
        owned.callback(publisher.close)
        publisher.publish((0, 0), policy.shard)
    for version in (1, 2):
        if plan.trainer:
            engine.sleep(PARTS)
            peaks["whole"], before = max(peaks["whole"], card.peak), card.used
            card.reset_counts()
            for _ in trainer.step(largest_pass(run)):
                pass
            peaks["step"] = card.peak - before
            publisher.publish((0, version), policy.shard)
            policy.score(PROBE)
            engine.wake(PARTS)
        # As every transport does, the receiver makes one copy of the version on the server's GPU.
        staged = engine.prepare({name: torch.empty_like(each) for name, each in (adapter or engine).weights.items()})
        if version == 2:
            _generate(engine, run)
        engine.swap(staged, version)
        del staged
        engine.probe(PROBE)
    return peaks | {"whole": max(peaks["whole"], card.peak)}


def _generate(engine: Engine, run: RunConfig) -> None:
    """Full passes of prompts beside a full batch that decodes, with the costliest sampling settings."""
    costly: dict[str, Any] = {"top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1, "top_logprobs": 5}
    full = [Sequence([1 + number] * 32, 8, **costly) for number in range(run.server.max_running)]
    # The largest pass is captured at the start. The next largest first runs outside the graphs, beside their memory.
    long = Sequence([0] * min(engine.prefill_tokens * 7 // 8, engine.context - 1), 1)
    for sequences in ([long], full):
        for sequence in sequences:
            engine.submit(sequence)
        while engine.busy:
            engine.step()
    assert all(sequence.finish == "length" for sequence in (long, *full))


def largest_pass(run: RunConfig) -> list[list[Episode]]:
    """As much of a batch as fills one micro-batch. Answers use their whole budget, but for the last."""
    budget = run.sampling.max_new_tokens
    room, groups = max(run.trainer.micro_batch_tokens or 0, PROMPT + budget), list[list[Episode]]()
    # Only answers have logits, so where they can fill the pass alone, short prompts are the worst case.
    prompt = 1 if PROMPT + budget < room <= run.trainer.batch_size * run.rollout.group_size * budget else PROMPT
    while room > prompt and len(groups) < run.trainer.batch_size:
        room -= prompt
        group = []
        while len(group) < 2 or (room and len(group) < run.rollout.group_size):
            length = min(budget, room + 1)  # an answer's last token takes no place
            room -= length - 1
            answer = [len(group)] * length  # the prefix tree would compute equal answers only once
            sample = Sample([len(groups)] * prompt, answer, [1] * length, [0.0] * length, [0] * length, "length")
            group.append(Episode([sample], reward=2.0 ** len(group)))
        groups.append(group)
    return groups


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Models are built from their config, in memory that is never touched."""

    def load_model(folder: str, dtype: torch.dtype, device: torch.device) -> Any:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(folder), dtype=dtype
            )
        model.to_empty(device="cpu").tie_weights()
        return model.to(device).eval()

    with mock.patch.object(network, "load_model", load_model), mock.patch.object(opening, "load_model", load_model):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of their names (default: all)")
    wanted = parser.parse_args().cases or [""]
    cases = {name: case for name, case in (CASES | HELD_OUT | HYBRIDS).items() if any(part in name for part in wanted)}
    print_table({name: meter(case) for name, case in cases.items()})


if __name__ == "__main__":
    main()
