"""The built-in inference engine: its scheduler, KV cache and sampler."""

from realsys.serving.engine.scheduler import Engine, Prepared

__all__ = ["Engine", "Prepared"]
