"""The families that have experts, and plain transformers' routing."""

import pytest
import torch

from support.families import FAMILIES


def expert_families(*quick):
    """All of them as test parameters, of which those not named are slow."""
    names = [name for name, family in FAMILIES.items() if "experts" in family.traits]
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def expert_blocks(model):
    return [module for module in model.modules() if hasattr(module, "experts")]


@torch.no_grad()
def plain_routing(model, ids):
    """[tokens, layers, k]: what transformers passes to each layer's experts, sorted."""
    found = []
    layers = (block.experts for block in expert_blocks(model))
    hooks = [each.register_forward_pre_hook(lambda _, args: found.append(args[1])) for each in layers]
    model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1).sort().values


def unpacked(rows, layers):
    """Rows of bytes, in the form of `plain_routing`."""
    return torch.tensor([list(row) for row in rows]).view(len(rows), layers, -1).sort().values
