"""Convolutions and scans that continue from stored states, and update them in place. For generation.

`states` is float32, with a state in each slot. A step has one token for each of `slots`. A run has consecutive tokens
of one sequence. A CPU's kernels do both. On a GPU, steps have kernels of ours, and runs take the makers' if installed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models import cpu
from realsys.models.cuda import recurrent_steps  # noqa: F401 - registers the operators
from realsys.models.cuda.transfer import upload
from realsys.models.packed_recurrence import Span, of_similar_length, padded_places, with_zero
from realsys.models.recurrent import Convolution, Scan
from realsys.models.trial import check_close, passes_trial

_SMALLEST = 2048  # numbers in a state; below this, a CPU's kernel saves less than compiling it takes
_LEAST_LOG_DECAY = -50.0  # a smaller decay is as good as zero, and would make slow subnormal numbers

Operation = Convolution | Scan
_Kernel = Callable[[Any, Tensor, Tensor], Tensor]


def step(operation: Operation, states: Tensor, slots: Tensor) -> Tensor:
    """`slots` is int64. It may repeat a slot only for rows of padding."""
    return (_kernel(operation, states) or _torch_step)(operation, states, slots)


class Runs:
    """The runs of one pass over a row of `tokens` tokens. A span's state is a slot, and no two have the same."""

    def __init__(self, spans: list[Span], tokens: int, device: torch.device) -> None:
        self._spans, self._tokens, self._device = spans, tokens, device

    def __call__(self, operation: Operation, states: Tensor) -> Tensor:
        """The output for the whole row. It is zero for tokens that are in no run."""
        like = operation.x if isinstance(operation, Convolution) else operation.v
        out = like.new_zeros(self._tokens + 1, *like.shape[1:])  # padding's outputs go to the last place
        if states.is_cpu and (kernel := _kernel(operation, states)):
            for first, length, slot in self._spans:
                tokens = slice(first, first + length)
                out[tokens] = kernel(select(operation, tokens), states, torch.tensor([slot]))
            return out[:-1]
        inputs = [with_zero(each) for each in ([like] if isinstance(operation, Convolution) else operation.inputs)]
        for places, lengths, slots in self._batches:
            batch = [each.index_select(0, places).unflatten(0, (len(slots), -1)) for each in inputs]
            if isinstance(operation, Convolution):
                found, last = _convolve_batch(operation, batch[0], states.index_select(0, slots), lengths)
            else:
                found, last = operation.chunked(*batch, states.index_select(0, slots))
            states.index_copy_(0, slots, last.float())
            out.index_copy_(0, places, found.flatten(0, 1).to(out.dtype))
        return out[:-1]

    @functools.cached_property
    def _batches(self) -> list[list[Tensor]]:
        """For each batch of runs of similar length: its tokens' places, and its runs' lengths and slots."""
        batches = []
        for batch in of_similar_length(self._spans):
            _, lengths, slots = zip(*batch, strict=True)
            places = padded_places(batch, self._tokens).flatten()
            batches.append([upload(each, self._device) for each in (places, lengths, slots)])
        return batches


def _convolve_batch(convolution: Convolution, x: Tensor, first: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`x` is [runs, padded length, channels]. Returns the outputs, and the states after each run's own length."""
    kept, x = first.shape[1], torch.cat([first.to(x.dtype), x], 1)
    last = lengths[:, None, None] + torch.arange(kept, device=x.device)[:, None]
    out = convolution.whole(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    return out[:, kept:], x.gather(1, last.expand(first.shape))


def select(operation: Operation, tokens: slice) -> Operation:
    if isinstance(operation, Convolution):
        return operation._replace(x=operation.x[tokens])
    q, k, v, log_decay, rate = (each[tokens] for each in operation.inputs)
    return operation._replace(q=q, k=k, v=v, log_decay=log_decay, rate=rate)


def _torch_step(operation: Operation, states: Tensor, slots: Tensor) -> Tensor:
    state = states.index_select(0, slots)
    if isinstance(operation, Convolution):
        window = torch.cat([state, operation.x[:, None].float()], 1)
        states.index_copy_(0, slots, window[:, 1:])
        return _with_bias((window * operation.weight.T).sum(1), operation)
    q, k, v, log_decay, rate = (each.float() for each in operation.inputs)
    q, k = (each[:, :, None].expand(-1, -1, v.shape[1] // k.shape[1], -1).flatten(1, 2) for each in (q, k))
    state *= log_decay.exp().reshape(*rate.shape, -1, 1)
    if operation.delta_rule:
        q, k = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        q, v = q * q.shape[2] ** -0.5, v - (k[:, :, None] @ state)[:, :, 0]
    state.addcmul_(k[..., None], (v * rate[..., None])[:, :, None])
    states.index_copy_(0, slots, state)
    return (q[:, :, None] @ state)[:, :, 0].to(operation.v.dtype)


def _with_bias(out: Tensor, convolution: Convolution) -> Tensor:
    return (out if convolution.bias is None else out.add_(convolution.bias)).to(convolution.x.dtype)


def _cpu_kernel(kernels: cpu.Kernels, operation: Operation, states: Tensor, slots: Tensor) -> Tensor:
    """The tokens are divided equally among `slots`."""
    places = states[0], slots, states.stride(0), len(slots), len(operation[0]) // len(slots)
    if isinstance(operation, Convolution):
        x, weight = (each.float().contiguous() for each in (operation.x, operation.weight.T))
        kernels("convolve", x, weight, out := torch.empty_like(x), *places, *operation.weight.shape)
        return _with_bias(out, operation)
    q, k, v, log_decay, rate = (each.float().contiguous() for each in operation.inputs)
    decay, out = F.threshold(log_decay, _LEAST_LOG_DECAY, -torch.inf).exp_(), torch.empty_like(v)
    sizes = v.shape[1], *k.shape[1:], decay.numel() // rate.numel()
    kernels("scan", q, k, v, decay, rate, out, *places, *sizes, operation.delta_rule)
    return out.to(operation.v.dtype)


def _cuda_kernel(operation: Operation, states: Tensor, slots: Tensor) -> Tensor:
    if isinstance(operation, Convolution):
        x = operation.x.contiguous()
        out = torch.empty_like(x, dtype=x.dtype if operation.bias is None else torch.float32)
        torch.ops.realsys.convolve_step(out, states, slots, x, operation.weight.contiguous())
        return _with_bias(out, operation)
    inputs = [each.contiguous() for each in operation.inputs]
    torch.ops.realsys.scan_step(out := torch.empty_like(inputs[2]), states, slots, *inputs, operation.delta_rule)
    return out


def _kernel(operation: Operation, states: Tensor) -> _Kernel | None:
    if isinstance(operation, Convolution):
        return _tried_kernel(states.device, states.shape[1:], None, ((operation.x.shape[1:], operation.x.dtype),))
    inputs = tuple((each.shape[1:], each.dtype) for each in operation.inputs)
    return _tried_kernel(states.device, states.shape[1:], operation.delta_rule, inputs)


@functools.cache
def _tried_kernel(
    device: torch.device, shape: tuple[int, ...], delta_rule: bool | None, inputs: tuple[tuple[Any, torch.dtype], ...]
) -> _Kernel | None:
    """The device's kernel, if it agrees with torch at these sizes. `delta_rule` is None for a convolution."""
    generator = torch.Generator().manual_seed(0)

    def noise(dtype: torch.dtype, *sizes: int) -> Tensor:
        return upload(torch.randn(sizes, generator=generator), device, dtype)

    kernel: _Kernel = _cuda_kernel
    if device.type != "cuda":
        suits = shape[-1] % cpu.LANES == 0 and torch.Size(shape).numel() >= _SMALLEST
        values = cpu.LANES if delta_rule is None else shape[-1]
        if not suits or not (kernels := cpu.kernels_for("recurrent", noise(torch.float32, 1), VALUES=values)):
            return None
        kernel = functools.partial(_cpu_kernel, kernels)

    def trial() -> None:
        x, *others = (noise(dtype, 2, *sizes) for sizes, dtype in inputs)
        operation: Operation = Convolution(x, noise(x.dtype, shape[1], shape[0] + 1), None, NotImplemented)
        if delta_rule is not None:
            operation = Scan(x, others[0], others[1], -others[2].abs(), others[3], delta_rule, NotImplemented)
        found, slots = noise(torch.float32, 3, *shape), upload([2, 0], device)
        expected, tolerance = found.clone(), 1e-4 if x.dtype is torch.float32 else 2e-2
        check_close(kernel(operation, found, slots), _torch_step(operation, expected, slots), tolerance)
        check_close(found, expected, 1e-4)

    return kernel if passes_trial("a recurrent layer's kernel", "torch's operators update its state", trial) else None
