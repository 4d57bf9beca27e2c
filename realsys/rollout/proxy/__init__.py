"""OpenAI's and Anthropic's APIs for agents in training. A key identifies an episode, whose calls become samples."""
