"""OpenAI's API for agents in training. The API key identifies an episode, whose calls become its samples."""
