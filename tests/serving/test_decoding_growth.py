import torch

from realsys.models.attention import KVShape
from realsys.models.attention_options import AttentionShape
from realsys.serving.engine.kv_cache import BLOCK, KVCache
from realsys.serving.engine.paged_layout import PagedLayout


def test_each_block_of_a_growing_table_is_converted_once():
    read = []

    class Block:
        def __index__(self):
            read.append(self)
            return 0

    cache, table = KVCache(KVShape({0: AttentionShape(1, 1, 8, 8)}, {}), 1, torch.float32, torch.device("cpu")), []
    for blocks in range(1, 101):
        table.append(Block())
        PagedLayout(cache, [(table, blocks * BLOCK)], [])
    assert set(read) == set(table) and len(read) <= 2 * len(table)  # `array` checks a value, and then stores it
