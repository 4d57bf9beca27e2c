"""Publishing and receiving a version of the weights."""
