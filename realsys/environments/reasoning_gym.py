"""The procedural tasks of the `reasoning-gym` package: their rows, and their own scorers as a built-in reward."""

import ast
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

from realsys.data.rows import Row
from realsys.errors import ConfigError, check_installed, needs, suggestion
from realsys.rewards.builtin import Builtin

_INSTRUCTION = "Give your final answer between <answer> and </answer>."
# The package seeds row i with seed + i, so its seeds 0 and 1 would share all rows but one.
_SEED_STRIDE = 1_000_000


def rows(name: str, size: int = 500, seed: int = 0, instruction: str = _INSTRUCTION, **config: Any) -> Iterator[Row]:
    """`config` has the dataset's own settings, such as its difficulty."""
    spec = json.dumps({"name": name, "size": size, "seed": seed * _SEED_STRIDE % 2**31, **config})
    for entry in _dataset(spec):
        prompt = f"{entry['question']}\n\n{instruction}".rstrip()
        # Not JSON, which has no tuples: ARC's scorers would give 0 for the right grid.
        yield {"prompt": prompt, "answer": entry["answer"], "gym_dataset": spec, "gym_entry": repr(_literal(entry))}


class ReasoningGym(Builtin):
    columns = ["gym_entry"]

    def __init__(self) -> None:
        check_installed("reasoning_gym", "reasoning_gym")

    def score(self, reply: str | None, row: Row) -> float:
        from reasoning_gym.utils import extract_answer

        if reply is None:
            return 0.0
        dataset, entry = _dataset(row["gym_dataset"]), ast.literal_eval(row["gym_entry"])
        tagged = extract_answer(reply)
        try:
            return float(dataset.score_answer(reply.strip() if tagged is None else tagged, entry))
        except (ValueError, TypeError, LookupError):
            # Some scorers raise at an answer that they can't parse. It is wrong, unless the reference fails too.
            dataset.score_answer(entry["answer"], entry)
            return 0.0


@functools.cache
def _dataset(spec: str) -> Any:
    with needs("reasoning_gym"):
        from reasoning_gym.composite import DatasetSpec
        from reasoning_gym.factory import DATASETS, create_dataset

    config = json.loads(spec)
    if (name := config["name"]) not in DATASETS:
        raise ConfigError(f"reasoning-gym has no dataset {name!r}{suggestion(str(name), DATASETS)}")
    try:
        if name == "composite":
            config["datasets"] = [DatasetSpec(**{"config": {}} | each) for each in config.get("datasets", ())]
        return create_dataset(**config)
    except (TypeError, AssertionError, ValueError) as error:
        raise ConfigError(f"the settings of {name} are refused: {error}") from None


def _literal(value: Any) -> Any:
    """In the types that `ast.literal_eval` reads. Any other object becomes its text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    if kind := next((kind for kind in (list, tuple, set) if isinstance(value, kind)), None):
        return kind(map(_literal, value))
    is_plain = value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)
