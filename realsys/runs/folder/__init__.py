"""The run folder: its checkpoints, history and timeline, and the formats of earlier releases."""
