"""The built-in inference engine: its scheduler, KV cache and sampler."""

from realsys.serving.engine.scheduler import Engine
from realsys.serving.engine.weights import Prepared

__all__ = ["Engine", "Prepared"]
