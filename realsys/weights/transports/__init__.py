"""The weight transports, one per file. `interface.py` defines what a transport implements."""
