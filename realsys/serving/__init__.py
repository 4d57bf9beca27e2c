"""The built-in generation engine and its HTTP dialects."""
