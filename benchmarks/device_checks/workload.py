"""The model and the prompts that are timed: Qwen2.5-1.5B's shape on a GPU, and a sliver of it on a CPU."""

import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import tiny
from realsys.models.loading import choose_device, choose_dtype

DEVICE = choose_device(0)
ON_GPU = DEVICE.type == "cuda"
DTYPE = choose_dtype("auto", DEVICE)
SAMPLES, NEW_TOKENS = 8, 128 if ON_GPU else 16
_QWEN = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
}
_SLIVER = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}

transformers.logging.disable_progress_bar()


def describe_machine() -> str:
    name = torch.cuda.get_device_name() if ON_GPU else "CPU"
    return f"{name}, torch {torch.__version__}, transformers {transformers.__version__}"


def save_model(folder: Path) -> None:
    config = transformers.Qwen2Config(**_QWEN if ON_GPU else _SLIVER, num_key_value_heads=2, tie_word_embeddings=True)
    torch.manual_seed(0)
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()


def prompts(count: int, seed: int) -> list[list[int]]:
    """Of 60 to 120 tokens, like GSM8K's questions in a chat template. No two begin alike, so none is found cached."""
    rng, letters = random.Random(seed), range(tiny.WORDS.index("a"), tiny.WORDS.index("z") + 1)
    return [rng.choices(letters, k=rng.randint(60, 120)) for _ in range(count)]


def seconds(work: Callable[..., object], *args: object) -> float:
    started = time.monotonic()
    work(*args)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.monotonic() - started
