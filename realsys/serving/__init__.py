"""The built-in generation engine, its HTTP dialects, and the backends of a run's servers."""
