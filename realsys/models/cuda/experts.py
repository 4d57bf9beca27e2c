"""Grouped products on a GPU, as torch operators that import Triton when they first run.

torch's own grouped product waits for the device, except in bfloat16 on Hopper and data-centre Blackwell. There it takes
the large products. A weight is [experts, outputs, inputs], and is contiguous or the transpose of a contiguous tensor.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from realsys.models.cuda.transfer import upload
from realsys.models.trial import check_close, passes_trial

_MANY_ROWS = 32  # of the mean expert. Up to here, reading the weights takes longer than multiplying them


def product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    experts, outputs, inputs = weight.shape
    large = len(rows) > _MANY_ROWS * experts and outputs % 64 == inputs % 64 == 0
    if large and has_native_product(rows.device, rows.dtype):
        return torch._grouped_mm(rows, weight.mT, ends)
    launch_product(out := rows.new_empty(len(rows), outputs), rows, weight, ends)
    return out


@functools.cache
def has_native_product(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> None:
        values = upload(torch.randn(4, 64, 64, generator=torch.Generator().manual_seed(0)), device, dtype)
        rows, ends = values[3], upload([5, 5, 64], device, torch.int32)
        for weight in (values[:3], values[:3].mT):
            expected = torch.cat([rows[:5].float() @ weight[0].float(), rows[5:].float() @ weight[2].float()])
            check_close(torch._grouped_mm(rows, weight, ends), expected, 1e-2)

    exists = dtype is torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return exists and passes_trial("torch's grouped product", "the Triton kernel takes large products too", trial)


def product_options(weight: Tensor, rows: int) -> dict[str, Any]:
    many = rows > _MANY_ROWS * len(weight)
    wide = many and weight.itemsize == 2
    options = _options(weight, 128 if wide else 64, 128 // weight.itemsize) | {"TILE_ROWS": 64 if many else 16}
    return options | {"EXPERTS": len(weight), "PADDED_EXPERTS": max(2, _power_of_two(len(weight)))}


def gradient_options(total: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    return _options(total, 128 if dtype.itemsize == 2 else 64, 64) | {"TILE_ROWS": 32}


def _options(weight: Tensor, tile_outputs: int, tile_inputs: int) -> dict[str, Any]:
    _, outputs, inputs = weight.shape
    assert weight.is_contiguous() or weight.mT.is_contiguous()
    return {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "OUTPUT_STRIDE": weight.stride(1),
        "INPUT_STRIDE": weight.stride(2),
        "TILE_OUTPUTS": min(tile_outputs, max(16, _power_of_two(outputs))),  # `tl.dot` needs at least 16
        "TILE_INPUTS": min(tile_inputs, max(16, _power_of_two(inputs))),
        "WIDEN": False,
        "num_warps": 4,
        "num_stages": 3,
    }


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@torch.library.custom_op("realsys::grouped_product", mutates_args=("out",))
def launch_product(out: Tensor, rows: Tensor, weight: Tensor, ends: Tensor) -> None:
    import triton

    from realsys.models.cuda import expert_kernels

    options = product_options(weight, len(rows)) | {"WIDEN": triton.knobs.runtime.interpret}
    # The host does not know the experts' sizes, so it allows for a partial last tile in each.
    down = min(len(rows), len(rows) // options["TILE_ROWS"] + len(weight))
    grid = (down * math.ceil(out.shape[1] / options["TILE_OUTPUTS"]),)
    with torch.cuda.device_of(out):
        expert_kernels.product[grid](rows, weight, ends, out, **options)


@torch.library.custom_op("realsys::add_weight_gradient", mutates_args=("total",))
def add_weight_gradient(total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
    import triton

    from realsys.models.cuda import expert_kernels

    options = gradient_options(total, grad.dtype) | {"WIDEN": triton.knobs.runtime.interpret}
    experts, outputs, inputs = total.shape
    grid = math.ceil(inputs / options["TILE_INPUTS"]), math.ceil(outputs / options["TILE_OUTPUTS"]), experts
    with torch.cuda.device_of(total):
        expert_kernels.add_weight_gradient[grid](grad, rows, ends, total, **options)
