"""What the server and the trainer share: loading a transformers model, and running it on packed tokens."""
