"""The plan for cascade decoding, on random trees of prefixes."""

import itertools
import random

import numpy as np
import pytest
import torch

from realsys.models.cuda.graphs import bucket
from realsys.models.cuda.paged_attention import COVERED, MEMBERS, NO_MEMBER
from realsys.serving.engine import shared_tiles
from realsys.serving.engine.kv_cache import BLOCK
from support.simulated_cuda.kernels import tables_read


def checked_plan(tables, width):
    """Whatever is left out of a plan, each sequence must read its own blocks, and each of them once."""
    full, tokens = np.array([len(table) for table in tables]), bucket(len(tables))
    padded = torch.zeros(tokens, full.max() + 1, dtype=torch.int32)
    for row, table in enumerate(tables):
        padded[row, : len(table)] = torch.tensor(table)
    tiles, coverage = shared_tiles.plan_tiles(padded[: len(tables)].numpy(), full, tokens, width)
    positions = torch.tensor([*full * BLOCK, *[0] * (tokens - len(tables))])
    plan = torch.from_numpy(tiles), torch.from_numpy(coverage)
    assert torch.equal(tables_read(padded, torch.arange(tokens), positions, *plan, BLOCK), padded)
    return tiles[tiles[:, MEMBERS] != NO_MEMBER], coverage[: len(tables), COVERED]


@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_reads_each_of_its_blocks_once(seed, monkeypatch):
    monkeypatch.setattr(shared_tiles, "MIN_SAVED_BLOCKS", 0)
    rng, blocks, tables = random.Random(seed), itertools.count(1), [[]]
    recent = rng.choice([3, 1000])  # with few parents to choose from, the tree is deeper than a token has parts
    for _ in range(rng.choice([1, 7, 40, 250])):
        parent = rng.choice(tables[-recent:])
        kept = max(0, len(parent) - rng.choice([0, 0, 1, 5, 30]))
        tables.append(parent[:kept] + list(itertools.islice(blocks, rng.choice([0, 1, 3, 20]))))
    checked_plan(rng.sample(tables, len(tables)), rng.choice([2, 8, 64]))


def test_groups_under_a_system_prompt_read_an_eighth_of_their_prompts():
    system = list(range(128))
    tables = [system + list(range(1000 * group, 1000 * group + 32)) for group in range(1, 33)] * 8
    tiles, covered = checked_plan(tables, 8)
    assert (covered == 160 * BLOCK).all() and (tiles[:, 1] - tiles[:, 0]).sum() == covered.sum() / 8
    assert len(tiles) >= 128  # enough programs for a card


def test_a_batch_that_would_save_little_has_no_tiles():
    tiles, covered = checked_plan([list(range(20))] * 8, 8)
    assert not len(tiles) and not covered.any()
