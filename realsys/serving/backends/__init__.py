"""The backends of a run's `generation_server`: the built-in engine, or an SGLang or vLLM server."""
