"""The C files of this folder, compiled for this processor when they are first needed. Each takes under a second."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FLAGS = ("-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")
_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "l": ctypes.c_long, "f": ctypes.c_float}


@functools.cache
def compiled(name: str, signature: str, **constants: int) -> Callable[..., None] | None:
    """The function `name` of `name`.c, or None. `signature` has a letter an argument: pointer, long or float."""
    if os.environ.get("REALSYS_KERNELS") == "0":
        return None
    defines = [f"-D{key}={value:d}" for key, value in constants.items()]
    argv = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *defines, str(Path(__file__).with_name(f"{name}.c"))]
    try:
        with tempfile.TemporaryDirectory(prefix="realsys-") as folder:
            subprocess.run([*argv, "-o", f"{folder}/kernel.so"], check=True, capture_output=True, text=True, timeout=60)
            function = ctypes.CDLL(f"{folder}/kernel.so")[name]
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip().partition("\n")[0]
        logging.getLogger("realsys").warning(
            "generation will be slower: %s.c needs a C compiler with OpenMP, such as gcc (%s)", name, reason
        )
        return None
    function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return function
