"""Chooses what scans many tokens of a hybrid: its maker's kernel on a GPU, or else transformers' torch code."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from realsys.models.cuda.transfer import upload
from realsys.models.trial import check_close, passes_trial

CHUNK = 64  # tokens that a scan handles as one block
PIECE_TOKENS = 2048  # that torch's scans take at a time

# Takes a `Scan`'s five inputs with a batch dimension, and the first states or None.
# Returns the outputs and the last states.
Chunked = Callable[..., tuple[Tensor, Tensor]]

_trials: dict[Hashable, bool] = {}


def choose_scan(package: str, function: Any, call: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Chunked:
    """`function` is transformers' wrapper, which uses `package` on a GPU if it could import it.

    `call(function, is_kernel, ...)` gives either of them the arguments of a `Chunked`.
    """
    plain = functools.partial(call, inspect.unwrap(function), False)
    if inputs[0].is_cuda and package in sys.modules:
        kernel = functools.partial(call, function, True)
        key = function, torch.is_grad_enabled(), *((each.shape[1:], each.dtype) for each in inputs)
        if key not in _trials:
            trial = functools.partial(_trial, kernel, plain, inputs)
            _trials[key] = passes_trial(f"the scan kernel of {package}", "torch's far slower code runs", trial)
        if _trials[key]:
            return kernel
    return functools.partial(_in_pieces, plain)


def _trial(kernel: Chunked, plain: Chunked, like: tuple[Tensor, ...]) -> None:
    """In training, gradients are compared too: a prompt gets its completions' gradients through the states."""
    generator, (_, k, v, *_), training = torch.Generator().manual_seed(0), like, torch.is_grad_enabled()

    def noise(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return upload(torch.randn(2, *shape, generator=generator), v.device, dtype)

    inputs = [noise((CHUNK + 16, *each.shape[1:]), each.dtype) for each in like]
    inputs[3:] = (
        -0.05 * inputs[3].abs(),
        0.1 * inputs[4].sigmoid(),
        noise((v.shape[1], k.shape[2], v.shape[2]), torch.float32),
    )
    sides = []
    # The hooks hide this from the activation checkpoint of the layer, which counts the tensors that are saved.
    with saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
        for scan in (kernel, plain):
            leaves = [each.clone().requires_grad_(training) for each in inputs]
            results = list(scan(*leaves))
            if training:
                loss = (results[0] * inputs[2]).sum() + (results[1] * inputs[5]).sum()
                results += torch.autograd.grad(loss, leaves, materialize_grads=True)
            sides.append(results)
    for found, expected in zip(*sides, strict=True):
        check_close(found, expected, 0.05)  # the kernels round to 16 bits, or to TF32, between their products


def _in_pieces(scan: Chunked, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Run a torch scan on a few tokens at a time, and compute each piece again for its gradient.

    Whole, such a scan keeps several times the rest of its layer's activations, and its backward pass is quadratic.
    """
    (*inputs, state), outputs = arguments, []
    length = max(1, PIECE_TOKENS // (len(inputs[0]) * CHUNK)) * CHUNK
    for piece in zip(*(each.split(length, 1) for each in inputs), strict=True):
        if torch.is_grad_enabled():
            out, state = checkpoint(scan, *piece, state, use_reentrant=False, preserve_rng_state=False)
        else:
            out, state = scan(*piece, state)
        outputs.append(out)
    return torch.cat(outputs, 1), state
