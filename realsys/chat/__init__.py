"""From chat messages to a prompt, and from an answer to its thoughts and tool calls."""
