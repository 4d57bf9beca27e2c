"""Giving the weights' memory up, and taking it again. They come back exactly as they were."""

import contextlib
import ctypes
import gc
import tempfile
from typing import Any

import torch
from safetensors.torch import load_file, save_file

PARTS = ("weights", "kv_cache")


def put_away(model: Any) -> None:
    """From a GPU to the host's memory; from there to a file without a name, of which only a mapping is kept."""
    if model.device.type == "cuda":
        model.cpu()
        return
    with tempfile.TemporaryDirectory(prefix="realsys-") as folder:
        save_file({name: each.data.contiguous() for name, each in model.named_parameters()}, f"{folder}/weights")
        mapped = load_file(f"{folder}/weights")
    for name, parameter in model.named_parameters():
        parameter.data = mapped[name]


def bring_back(model: Any, device: torch.device) -> None:
    if device.type == "cuda":
        model.to(device)
        return
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def release_memory() -> None:
    """Have the allocators hand what is free back to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
