"""Datasets: their formats, the checks of their rows, and the prompts that are made of them."""
