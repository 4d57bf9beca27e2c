"""What a run's `generation_server` holds: the built-in engine, or an SGLang or vLLM server."""
