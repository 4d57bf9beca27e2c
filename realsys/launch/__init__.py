"""Starts processes locally, under Ray or under Slurm, and ends them with their owner. Knows nothing of RL."""
