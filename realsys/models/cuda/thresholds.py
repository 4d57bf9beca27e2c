"""Top-k and top-p on a GPU. Sorting a batch's probabilities would take about as long as the model's pass."""

import torch
from torch import Tensor

OPTIONS = {"WIDTH": 2048, "num_warps": 8}


def thresholds_by_search(probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The lowest probability that each row keeps. `top_k`, `top_p` and the result are float32 of [rows, 1]."""
    out = probabilities.new_empty(len(probabilities), 1)
    torch.ops.realsys.thresholds(out, probabilities.contiguous(), top_k.contiguous(), top_p.contiguous())
    return out


def launch(out: Tensor, probabilities: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    from realsys.models.cuda.sampling_kernels import find_thresholds

    rows, size = probabilities.shape
    find_thresholds[(rows,)](probabilities, top_k, top_p, out, size, **OPTIONS)


torch.library.custom_op("realsys::thresholds", launch, mutates_args=("out",))
