"""The two large examples: the plan's estimate for a trainer rank's GPU, against its metered peak. It needs no GPU.

One rank runs the real trainer on the simulated card, in torch's fake process group, from sparse model files of the real
size. So nothing is computed or sent, and NCCL's buffers are left to the plan's reserve.
"""

import argparse
import gc
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from gpu_memory import PROBE, PROMPT, QWEN25_7B, QWEN25_32B, largest_pass
from harness import print_table
from realsys.config import RunConfig
from realsys.config.file import load_config
from realsys.distributed import ProcessGroup
from realsys.launch.hardware import Memory
from realsys.memory import estimate
from realsys.memory.report import checked_plan
from realsys.memory.workload import run_workload
from realsys.models.outline import meta_model, outline
from realsys.training.policy import Policy
from realsys.training.trainer import Trainer

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.simulated_cuda import CUDA, simulate

EXAMPLES = Path(__file__).parent.parent / "examples"
CARD = Memory(80_000_000_000, 80_000_000_000, True)
CASES = {
    "7B on 8": ("7b_on_8_gpus.yaml", QWEN25_7B, []),
    "32B on 64": ("32b_on_64_gpus.yaml", QWEN25_32B, []),
    "32B on 64, LoRA": ("32b_on_64_gpus.yaml", QWEN25_32B, ["trainer.lora=true"]),
}


class EqualRanks(ProcessGroup):
    """Rank 0 of ranks that all have the same data."""

    def __init__(self, size: int) -> None:
        self.size = size

    def all_gather(self, value: Any) -> list[Any]:
        return [value] * self.size


def write_hollow_model(folder: str, settings: dict[str, Any]) -> None:
    transformers.AutoConfig.for_model(**settings).save_pretrained(folder)
    for number, (name, each) in enumerate(meta_model(folder, torch.bfloat16).named_parameters()):
        entry = {"dtype": "BF16", "shape": list(each.shape), "data_offsets": [0, each.nbytes]}
        header = json.dumps({name: entry}).encode().ljust(256)
        with open(Path(folder, f"model-{number}.safetensors"), "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + each.nbytes)


def meter(example: str, model: dict[str, Any], overrides: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_hollow_model(folder, model)
        run = load_config(EXAMPLES / example, [f"model={folder}", *overrides])
        devices = [
            estimate.Device("a rank's GPU", True, CARD, ranks=1),
            estimate.Device("a server's", True, CARD, 0, 1),
        ]
        outcome, warning = checked_plan(run_workload(run, outline(folder), "bfloat16", PROMPT), devices)
        assert not warning and outcome.longest >= 16384 and outcome.plan.trainer and outcome.plan.server, warning
        peaks = _train(run.with_plan(outcome.plan), run.workers["model_worker"].count)
    gc.collect()
    rank, server = outcome.needs
    row = outcome.plan.trainer.model_dump() | peaks | {"estimate_gb": rank.estimate / 1e9}
    row |= {"reserve_gb": rank.reserve / 1e9, "server_estimate_gb": server.estimate / 1e9}
    return row | {"kv_cache_tokens": outcome.plan.server.kv_cache_tokens}


def _train(run: RunConfig, ranks: int) -> dict[str, float]:
    """Start, and make two steps. The second has Adam's state."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with simulate(memory=CARD.total, numbers=False) as card:
            policy = Policy(run.model, torch.bfloat16, CUDA, run.trainer, None, EqualRanks(ranks))
            trainer = Trainer(policy, run.trainer, {"train": run.sampling})
            start = card.peak
            for _ in range(2):
                for _ in trainer.step(largest_pass(run)):
                    pass
                policy.score(PROBE)
            return {"start_peak_gb": start / 1e9, "between_steps_gb": card.used / 1e9, "peak_gb": card.peak / 1e9}
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of their names (default: all)")
    wanted = parser.parse_args().cases or [""]
    print_table({name: meter(*case) for name, case in CASES.items() if any(part in name for part in wanted)})


if __name__ == "__main__":
    main()
