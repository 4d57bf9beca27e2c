"""Decoding on a CPU, where torch's own operators leave most of the time unused. Each has a plain twin in torch."""
