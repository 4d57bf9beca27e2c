"""Which rank trains which group."""

import heapq


def assign_to_ranks(tokens: list[int], minibatches: int, ranks: int) -> list[int]:
    """The rank of each group. Group i is in minibatch i % minibatches, however many ranks there are.

    Within a minibatch, groups go from largest to smallest, each to the rank with the fewest tokens so far.
    So the loads of two ranks differ by at most one group.
    """
    owners = [0] * len(tokens)
    for first in range(minibatches):
        loads = [(0, 0, rank) for rank in range(ranks)]
        for group in sorted(range(first, len(tokens), minibatches), key=lambda group: -tokens[group]):
            load, count, owners[group] = loads[0]
            heapq.heapreplace(loads, (load + tokens[group], count + 1, owners[group]))
    return owners
