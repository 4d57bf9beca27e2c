"""The families that have experts."""

import pytest

from support.families import FAMILIES


def expert_families(*quick):
    """All of them as test parameters, of which those not named are slow."""
    names = [name for name, family in FAMILIES.items() if "experts" in family.traits]
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
