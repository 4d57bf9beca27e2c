"""Imports the large libraries in the template, and keeps torch and transformers out of sight until a copy imports them.

So a process that has no use for torch does not find it in `sys.modules`.
"""

import contextlib
import importlib
import importlib.machinery
import os
import sys

_COMMON = """aiohttp.web asyncio jinja2.sandbox msgpack numpy.random psutil pydantic.main pydantic.fields pydantic.types
    redis.asyncio rich.console rich.live rich.table safetensors yaml zmq.asyncio"""
_TOKENIZERS = "transformers.models.auto.tokenization_auto transformers.tokenization_utils_tokenizers"
_MODELS = """torch._dynamo safetensors.torch transformers.models.auto.modeling_auto
    transformers.models.llama.modeling_llama transformers.models.qwen2.modeling_qwen2"""

_hidden = {}


def preload():
    _import(_COMMON)
    # transformers notes whether torch is there as it is imported, and realsys hides torch where it only tokenizes.
    sys.modules["torch"] = None
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    _import(_TOKENIZERS)
    del sys.modules["torch"], os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"]
    _hidden["transformers without torch"] = _take("transformers")
    _import(f"torch {_TOKENIZERS} {_MODELS}")
    _hidden.update(torch=_take("torch"), transformers=_take("transformers"))
    sys.meta_path.insert(0, _Revealer())


def _import(names):
    for name in names.split():
        with contextlib.suppress(ModuleNotFoundError):  # other versions of a library have other modules
            importlib.import_module(name)


def _take(package):
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


class _Revealer:
    """An import hook that puts a hidden package back, and applies the variables that its import would have read."""

    def find_spec(self, name, path, target=None):
        if name not in _hidden:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec.origin == _hidden[name][name].__file__:  # otherwise a test has put its own package on the path
            spec.loader = _Revealer()
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if module.__name__ == "torch":
            sys.modules.update(_hidden["torch"])
            torch = sys.modules["torch"]
            torch.default_generator.seed()
            if threads := os.environ.get("MKL_NUM_THREADS"):
                torch.set_num_threads(int(threads))
            return
        del sys.modules["transformers"]  # the simulated device imports it as soon as torch is there
        try:
            importlib.import_module("torch")
            sys.modules.update(_hidden["transformers"])
        except ModuleNotFoundError:
            sys.modules.update(_hidden["transformers without torch"])
        logging = sys.modules["transformers.utils.logging"]
        logging._reset_library_root_logger()
        logging._configure_library_root_logger()
