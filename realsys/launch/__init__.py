"""Where processes run, and how they are made to end with their owner. Knows nothing of RL."""
