"""Rewards: the processes that run them, their calling conventions, and the built-in ones."""
