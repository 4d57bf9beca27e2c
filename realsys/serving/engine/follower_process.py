"""The process of a `TensorParallelFollower`, which gets its arguments from rank 0 through a socket."""

import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

from realsys.data.serialization import receive_blocking
from realsys.distributed import Follower
from realsys.launch.local import parent_channel
from realsys.serving.engine.follower import TensorParallelFollower
from realsys.serving.engine.sharded_weights import WeightCalls


def _then_exit(function: Callable[[], Any]) -> None:
    """Exit without clean-up: the other thread is blocked in gloo, and rank 0 notices the closed connection."""
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main() -> None:
    channel = parent_channel()
    rank = TensorParallelFollower(channel, **receive_blocking(channel))
    # Weights arrive in a thread of their own, so that an update does not hold up the forward passes.
    weights = Follower(rank.weight_group, WeightCalls(rank.weights, rank.weight_group))
    threading.Thread(target=_then_exit, args=(weights.run,), daemon=True).start()
    Follower(rank.call_group, rank).run()


if __name__ == "__main__":
    _then_exit(main)
