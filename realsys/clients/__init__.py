"""Clients of generation servers."""
