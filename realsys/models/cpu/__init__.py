"""The C files of this folder, compiled for this processor when first needed. Without them, torch does their work."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

LANES = 16  # the dimension that a kernel vectorises must be a multiple of this
NARROWEST = 128  # below this hidden size, the kernels save less than the half second that compiling takes
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")


class Kernels:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._functions: dict[str, Any] = {}

    def __call__(self, name: str, *args: Tensor | int | float | None) -> None:
        """Tensors must be contiguous. The number of threads is added as the last argument.

        The first call fixes the C types, since a decode step makes hundreds of calls.
        """
        if not (function := self._functions.get(name)):
            function = getattr(self._library, name)
            function.argtypes = [*map(_c_type, args), ctypes.c_long]
            self._functions[name] = function
        function(*[_address(each) if isinstance(each, Tensor) else each for each in args], torch.get_num_threads())


def kernels_for(name: str, like: Tensor, **constants: int) -> Kernels | None:
    """The kernels of `name`.c for the device and dtype of `like`, or None if they can't be used."""
    if not like.is_cpu or like.dtype not in (torch.float32, torch.bfloat16) or os.environ.get("REALSYS_KERNELS") == "0":
        return None
    return _compiled(name, BFLOAT16=like.dtype is torch.bfloat16, **constants)


@functools.cache
def _compiled(name: str, **constants: int) -> Kernels | None:
    defines = [f"-D{key}={value:d}" for key, value in constants.items()]
    argv = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *defines, str(Path(__file__).with_name(f"{name}.c"))]
    try:
        with tempfile.TemporaryDirectory(prefix="realsys-") as folder:
            subprocess.run(
                [*argv, "-o", f"{folder}/k.so", "-lm"], check=True, capture_output=True, text=True, timeout=60
            )
            return Kernels(f"{folder}/k.so")
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip().partition("\n")[0]
        logging.getLogger("realsys").warning("the model will be slower: %s.c needs gcc with OpenMP (%s)", name, reason)
        return None


def _c_type(value: Tensor | int | float | None) -> type:
    return ctypes.c_float if isinstance(value, float) else ctypes.c_long if isinstance(value, int) else ctypes.c_void_p


def _address(tensor: Tensor) -> int:
    assert tensor.is_contiguous()
    return tensor.data_ptr()
