"""OpenAI's API for agents in training. A key names an episode, whose calls become its samples."""
