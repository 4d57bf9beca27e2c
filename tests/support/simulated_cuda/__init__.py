"""A simulated CUDA device, on which the CUDA branches of realsys run with real numbers.

Device tensors are CPU tensors whose storages carry a mark, and torch says "cuda" of them. The device enforces CUDA's
rules about mixed devices, graph capture and memory, and counts launches and blocking copies. It shows neither a race
between streams nor a speed.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

from support.simulated_cuda import driver, kernels, runtime, stand_ins  # noqa: F401 - two register stand-ins
from support.simulated_cuda.card import CUDA, Card, current

__all__ = ["CUDA", "Card", "environment", "simulate"]

VARIABLE = "SIMULATED_CUDA"


@contextlib.contextmanager
def simulate(memory=80 << 30, numbers=True, interpret=False):
    """Yields the `Card`. The simulation covers this thread and those that start meanwhile.

    Without `numbers` nothing is computed and every value reads as 0, so real sizes cost no time and no memory.
    With `interpret`, Triton's interpreter runs our kernels, in place of their references.
    """
    assert current.card is None, "a simulation is under way already"
    current.card = Card(memory, numbers, interpret)
    try:
        with runtime.patched(), driver.patched(), runtime.modes():
            yield current.card
    finally:
        current.card = None
        if dither := sys.modules.get("realsys.models.dither"):  # its cached tensor on this card may have no numbers
            dither._offsets.cache_clear()


def environment(**options):
    """Variables under which a new Python process, and its children, run under `simulate(**options)`."""
    here = Path(__file__).parent
    path = [here / "startup", here.parent.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {VARIABLE: json.dumps(options), "CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": os.pathsep.join(map(str, path))}
    return os.environ | added


@contextlib.contextmanager
def real_or_simulated(**options):
    """The machine's GPU if it has one, so that the same test checks a real card."""
    with contextlib.nullcontext() if torch.cuda.is_available() else simulate(**options):
        yield CUDA
