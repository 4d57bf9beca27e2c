"""Each Triton kernel against float64. Under --simulated, Triton's interpreter runs them on the CPU."""

import importlib.util
from pathlib import Path

import torch

from device_checks.figures import record
from device_checks.workload import ON_CARD, SMALL, Skipped, run_all
from support import kernel_checks, training_kernel_checks


def main(scratch: Path, device: torch.device) -> None:
    if not ON_CARD and not importlib.util.find_spec("triton"):
        raise Skipped("Triton is not installed")
    vocabulary = SMALL["vocab_size"]

    def attention() -> None:
        dtypes = tuple(kernel_checks.TOLERANCE) if ON_CARD else (torch.bfloat16,)
        for dtype, error in kernel_checks.check_attention(device, dtypes).items():
            record(f"paged attention's largest relative error in {dtype}", error)
        for dtype, error in kernel_checks.check_cascade(device, every_case=ON_CARD).items():
            record(f"cascade decoding's largest relative error in {dtype}", error)

    checks = {
        "top-k and top-p": lambda: kernel_checks.check_thresholds(device),
        "softmax and its gradient": lambda: training_kernel_checks.check_softmax(device, vocabulary),
        "SwiGLU and its gradient": lambda: training_kernel_checks.check_swiglu(device),
        "steps of recurrent layers": lambda: kernel_checks.check_recurrent_steps(device),
        "paged attention": attention,
    }
    run_all(checks)
