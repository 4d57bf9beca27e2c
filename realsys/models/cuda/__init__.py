"""Kernels and memory management for NVIDIA GPUs. Each fast path here is used only after its trial has passed."""
