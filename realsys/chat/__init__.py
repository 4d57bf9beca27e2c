"""The only renderer and the only parser: from chat messages to a prompt, and from a reply to thoughts and calls."""
