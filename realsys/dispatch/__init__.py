"""The manager's decisions, as state machines without I/O."""
