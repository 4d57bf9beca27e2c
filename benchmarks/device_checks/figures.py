"""What the parts measure. A figure is written at once, so that it outlives a part that fails later."""

import json
import operator
import os
from pathlib import Path
from typing import Any

Figure = dict[str, Any]

MODE = os.environ.get("DEVICE_CHECK_MODE")  # in a part's process
_FILE = "figures.jsonl"  # in the part's folder, which is its working directory
_BOUNDS = {"at least": operator.ge, "under": operator.lt}


def record(name: str, value: float, unit: str = "", **more: Any) -> None:
    figure = {"name": name, "value": value, "unit": unit, **more}
    with open(_FILE, "a") as file:
        print(json.dumps(figure), file=file)
    print(describe(figure))


def record_speed(name: str, value: float, unit: str, target: tuple[str, float] | None = None) -> None:
    """`target` is for an H100, such as ("under", 20). A simulation has no speed, and a CPU has no target."""
    if MODE == "simulated":
        print(f"{name}: no speed in a simulation")
    elif target and MODE == "card":
        record(name, value, unit, bound=target[0], target=target[1], met=_BOUNDS[target[0]](value, target[1]))
    else:
        record(name, value, unit)


def describe(figure: Figure) -> str:
    value, unit = figure["value"], figure["unit"]
    line = f"{figure['name']}: {value:{',.0f' if abs(value) >= 1000 else '.3g'}} {unit}".rstrip()
    if "target" in figure:
        line += f" (the target on an H100 is {figure['bound']} {figure['target']} {unit}: "
        line += "met)" if figure["met"] else "MISSED)"
    return line


def read_figures(folder: Path) -> list[Figure]:
    return [json.loads(line) for path in folder.glob(_FILE) for line in path.read_text().splitlines()]
