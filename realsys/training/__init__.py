"""The trainer: from scored groups of episodes to new weights. Start at `train_step` in trainer.py."""
