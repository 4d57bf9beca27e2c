"""Rewards that differ only by rounding are the same reward."""


def without_rounding(rewards: list[float]) -> list[float]:
    """Replace values that differ only by rounding with the highest of them, so that they compare equal.

    That covers float32 up to rewards of about 30, and float64 at any size. Whole numbers stay apart.
    """
    scale = max(map(abs, rewards), default=0.0)
    tolerance = max(1e-14 * max(1.0, scale), min(3e-7 * scale, 1e-5))
    merged: dict[float, float] = {}
    highest = float("inf")
    for reward in sorted(rewards, reverse=True):
        if highest - reward > tolerance:
            highest = reward
        merged[reward] = highest
    return [merged[reward] for reward in rewards]
