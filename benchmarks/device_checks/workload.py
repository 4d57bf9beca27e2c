"""The models and the prompts that are measured: Qwen2.5's shapes on a card, and a sliver of them anywhere else."""

import random
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from device_checks.figures import MODE
from gpu_memory import QWEN25_7B, QWEN25_15B
from realsys.models.loading import choose_device, choose_dtype
from support import tiny

DEVICE = choose_device(0)
ON_CARD = MODE == "card"
DTYPE = choose_dtype("auto", DEVICE)
DTYPE_NAME = str(DTYPE).removeprefix("torch.")
SAMPLES, NEW_TOKENS = 8, 128 if ON_CARD else 16

_SLIVER = {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
_SLIVER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SMALL, LARGE = (shape if ON_CARD else shape | _SLIVER for shape in (QWEN25_15B, QWEN25_7B))

transformers.logging.disable_progress_bar()


class Skipped(Exception):
    """This machine lacks what the part needs."""


def describe_machine() -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}, transformers {transformers.__version__}"


def run_all(checks: dict[str, Callable[[], object]]) -> None:
    """One that fails does not stop the others, since a card's time may not allow a second try."""
    failed = []
    for name, check in checks.items():
        try:
            check()
            print(f"{name}: right")
        except Skipped as reason:
            print(f"{name}: not checked, since {reason}")
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"wrong: {', '.join(failed)}")


def random_model(shape: dict[str, Any]) -> transformers.PreTrainedModel:
    """On the host. A card draws the weights, which would take a CPU minutes."""
    torch.manual_seed(0)
    with DEVICE if ON_CARD else torch.device("cpu"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**shape), dtype=DTYPE)
    model.cpu().eval()
    torch.cuda.empty_cache()
    return model


def model_folder(scratch: Path) -> str:
    """Of the 1.5B shape. The first part that asks saves it for the later ones."""
    folder = scratch.parent / "model"
    if not folder.exists():
        random_model(SMALL).save_pretrained(scratch / "model")
        tiny.make_tokenizer().save_pretrained(scratch / "model")
        (scratch / "model").rename(folder)
    return str(folder)


def prompts(count: int, seed: int) -> list[list[int]]:
    """Of 60 to 120 tokens, like GSM8K's questions in a chat template. No two begin alike, so none is found cached."""
    rng, letters = random.Random(seed), range(tiny.WORDS.index("a"), tiny.WORDS.index("z") + 1)
    return [rng.choices(letters, k=rng.randint(60, 120)) for _ in range(count)]


def seconds(work: Callable[..., object], *args: object) -> float:
    """From an idle device until it is idle again."""
    _synchronize()
    started = time.perf_counter()
    work(*args)
    _synchronize()
    return time.perf_counter() - started


def _synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
