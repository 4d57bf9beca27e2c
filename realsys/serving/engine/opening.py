"""Loads a model's folder into an engine on its devices."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from realsys.config import TrainerConfig
from realsys.models.loading import choose_device, choose_dtype, load_model
from realsys.models.lora import Adapter
from realsys.serving.engine import Engine
from realsys.serving.engine.parallel import TensorParallelRanks
from realsys.serving.engine.rank_weights import load_for_sharding


def open_engine(
    folder: str,
    dtype: str,
    owned: ExitStack,
    *,
    first_device: int = 0,
    tensor_parallel: int = 1,
    trainer: TrainerConfig | None = None,
    adapter_from: Path | None = None,
    **options: Any,
) -> tuple[Engine, Adapter | None]:
    """Returns the engine, and its LoRA adapter if `trainer` uses LoRA.

    Closing `owned` ends the other tensor-parallel ranks. `options` are passed to `Engine`.
    """
    device, adapter, ranks = choose_device(first_device), None, None
    if tensor_parallel > 1:
        model, deferred = load_for_sharding(folder, choose_dtype(dtype, device), device)
    else:
        model = load_model(folder, choose_dtype(dtype, device), torch.device("cpu"))  # the engine moves it
    recipe: dict[str, Any] = {"folder": folder}
    if trainer and trainer.lora:
        adapter = Adapter(model, trainer.lora, trainer.freeze_vision)
        recipe |= {"lora": trainer.lora.model_dump(), "freeze_vision": trainer.freeze_vision}
        if adapter_from:
            adapter.load(adapter_from)
    if tensor_parallel > 1:
        ranks = TensorParallelRanks(model, deferred, tensor_parallel, device, first_device, recipe)
        owned.callback(ranks.close)
    return Engine(model, device=device, ranks=ranks, **options), adapter
