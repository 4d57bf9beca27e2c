"""The memory plan: from a run's `workload` and its devices, the `planner` picks settings whose `estimate` fits.

Nothing here imports torch, except to ask about a worker's own GPU.
"""
