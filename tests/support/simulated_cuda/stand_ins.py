"""CPU code for the operators of torch that only CUDA has, and for our Triton kernels.

Each refuses what the real operator refuses, and returns no more than it does.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from support.simulated_cuda.functions import REPLACED
from support.simulated_cuda.operators import META, stand_in

_16_BITS = (torch.float16, torch.bfloat16)


@stand_in("aten::mm.dtype")
def _mm(a, b, out_dtype):
    assert a.dtype is b.dtype and (out_dtype is a.dtype or (a.dtype in _16_BITS and out_dtype is torch.float32))
    return a.to(out_dtype) @ b.to(out_dtype)


@stand_in("aten::addmm.dtype_out")
def _addmm(total, a, b, out_dtype, *, out):
    assert total.dtype is out.dtype is out_dtype
    return torch.add(total, _mm(a, b, out_dtype), out=out)


def _scores(q, k, bounds, scale, window):
    """For each sequence: its rows of `q` and of `k`, and its [heads, queries, keys] scores under the causal mask."""
    query_starts, key_starts, max_queries, max_keys = bounds
    assert query_starts.dtype is key_starts.dtype is torch.int32 and len(query_starts) == len(key_starts) > 1
    assert query_starts.is_contiguous() and key_starts.is_contiguous()
    assert query_starts[-1] == len(q) and key_starts[-1] == len(k)
    assert query_starts.diff().max() <= max_queries and key_starts.diff().max() <= max_keys
    for pairs in zip(itertools.pairwise(query_starts.tolist()), itertools.pairwise(key_starts.tolist()), strict=True):
        queries, keys = (slice(*pair) for pair in pairs)
        scores = torch.einsum("qhd,khd->hqk", q[queries], k[keys]) * scale
        age = torch.arange(-scores.shape[1], 0)[:, None] - torch.arange(-scores.shape[2], 0)  # from the bottom right
        yield queries, keys, scores.masked_fill((age < 0) | (age >= (window or math.inf)), -math.inf)


def _widened(q, k, v):
    assert q.dtype is k.dtype is v.dtype and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    return [x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (q, k, v)]


def _attention(q, k, v, bounds, scale, window):
    """The output, and the [heads, queries] logsumexp of each sequence."""
    out, logsumexps = torch.empty_like(q), []
    q, k, v = _widened(q, k, v)
    for queries, keys, scores in _scores(q, k, bounds, scale or q.shape[2] ** -0.5, window):
        out[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(2), v[keys])
        logsumexps.append(scores.logsumexp(2))
    return out, logsumexps


def _attention_backward(grad, q, k, v, out, logsumexps, bounds, scale, window):
    """Like the real kernels, it trusts the output and the logsumexp that it is given."""
    assert grad.dtype is out.dtype is q.dtype and grad.shape == out.shape == q.shape
    grads, scale = [torch.empty_like(x) for x in (q, k, v)], scale or q.shape[2] ** -0.5
    groups, grad = (k.shape[1], -1), grad.float()
    q, k, v = _widened(q, k, v)
    for (queries, keys, scores), logsumexp in zip(_scores(q, k, bounds, scale, window), logsumexps, strict=True):
        weights = (scores - logsumexp[:, : scores.shape[1], None]).exp()
        mean = (grad[queries] * out[queries]).sum(2).T[:, :, None]
        score_grads = weights * (torch.einsum("qhd,khd->hqk", grad[queries], v[keys]) - mean) * scale
        grads[0][queries] = torch.einsum("hqk,khd->qhd", score_grads, k[keys])
        grads[1][keys] = torch.einsum("hqk,qhd->khd", score_grads, q[queries]).unflatten(1, groups).sum(2)
        grads[2][keys] = torch.einsum("hqk,qhd->khd", weights, grad[queries]).unflatten(1, groups).sum(2)
    return tuple(grads)


def _flash_window(q, dropout, causal, window_size_left=None, window_size_right=None):
    if q.dtype not in _16_BITS:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if q.shape[2] % 8 or q.shape[2] > 256:
        raise RuntimeError("FlashAttention's head size must be a multiple of 8, and at most 256")
    assert not dropout and (causal or window_size_right == 0), "only causal attention is simulated"
    return None if window_size_left in (None, -1) else window_size_left + 1


@stand_in("aten::_flash_attention_forward")
def _flash(q, k, v, *args, scale=None, **windows):
    *bounds, dropout, causal, _ = args
    out, logsumexps = _attention(q, k, v, bounds, scale, _flash_window(q, dropout, causal, **windows))
    rng_state, unused = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return out, torch.cat(logsumexps, 1), rng_state, unused, q.new_empty(0)


@stand_in("aten::_flash_attention_backward")
def _flash_backward(grad, q, k, v, out, logsumexp, *args, scale=None, **windows):
    *bounds, dropout, causal, _, _ = args
    logsumexps, window = logsumexp.split(bounds[0].diff().tolist(), 1), _flash_window(q, dropout, causal, **windows)
    return _attention_backward(grad, q, k, v, out, logsumexps, bounds, scale, window)


def _check_efficient(q, k, bias, dropout, mask_type):
    if len(q) != 1 or q.shape[2] != k.shape[2] or any(x.stride(2) * x.itemsize % 16 for x in (q, k)):
        raise RuntimeError("the memory-efficient kernel needs one batch, as many key heads as query heads, all aligned")
    assert bias is None and not dropout and mask_type == 2, "only causal attention from the bottom right is simulated"


@stand_in("aten::_efficient_attention_forward")
def _efficient(q, k, v, bias, *args, scale=None, window_size=None):
    *bounds, dropout, mask_type, _ = args
    _check_efficient(q, k, bias, dropout, mask_type)
    out, logsumexps = _attention(q[0], k[0], v[0], bounds, scale, window_size)
    padded = torch.stack([F.pad(each, (0, math.ceil(bounds[2] / 32) * 32 - each.shape[1])) for each in logsumexps])
    return out[None], padded, torch.tensor(0), torch.tensor(0), *bounds[2:]


@stand_in("aten::_efficient_attention_backward")
def _efficient_backward(grad, q, k, v, bias, out, *args, scale=None, window_size=None):
    *bounds, logsumexp, dropout, _, _, mask_type, _ = args
    _check_efficient(q, k, bias, dropout, mask_type)
    grads = _attention_backward(grad[0], q[0], k[0], v[0], out[0], logsumexp, bounds, scale, window_size)
    return *(each[None] for each in grads), None


# torch's meta kernel for this operator lacks the argument `out`.
META["aten::_efficient_attention_backward"] = lambda *args, **_: (*map(torch.empty_like, args[1:4]), None)


# On a CPU, `F.rms_norm` is taken apart before the simulator sees it. CUDA has one kernel each way, like these two.
@torch.library.custom_op("simulated::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight).to(x.dtype).contiguous(), scale.contiguous()


@torch.library.custom_op("simulated::rms_norm_backward", mutates_args=())
def _rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    normed, inner = x * scale, grad.float() * weight
    x_grad = (inner - normed * (inner * normed).mean(-1, keepdim=True)) * scale
    return x_grad.to(x.dtype).contiguous(), (grad * normed).reshape(-1, len(weight)).sum(0).to(x.dtype)


def _save_norm(ctx, inputs, output):
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[1])


_rms_norm.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)))
_rms_norm_backward.register_fake(lambda grad, x, weight, _: (x.new_empty(x.shape), torch.empty_like(weight)))
_rms_norm.register_autograd(
    lambda ctx, grad, _: (*_rms_norm_backward(grad, *ctx.saved_tensors), None), setup_context=_save_norm
)


def _fused_rms_norm(x, shape, weight=None, eps=None):
    if weight is None or weight.ndim != 1 or weight.dtype is not x.dtype or eps is None:
        return torch.rms_norm(x, shape, weight, eps)
    return _rms_norm(x, weight, eps)[0]


REPLACED[F.rms_norm] = _fused_rms_norm


@stand_in("realsys::softmax_gradient")
def _softmax_gradient(logits, targets, temperature, out, stats):
    assert logits.dtype is stats.dtype is torch.float32 and all(
        x.is_contiguous() for x in (logits, targets, out, stats)
    )
    logprobs = (logits.double() / temperature).log_softmax(1)
    total = 1 / logprobs.amax(1).exp()
    out.copy_(total[:, None] * (logprobs.exp() - F.one_hot(targets, logits.shape[1])))
    chosen, entropy = logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)
    stats.copy_(torch.stack([chosen, entropy, total], 1))


@stand_in("realsys::swiglu")
def _swiglu(gates, ups, out):
    assert all(x.is_contiguous() for x in (gates, ups, out))
    torch.mul(F.silu(gates), ups, out=out)


@stand_in("realsys::swiglu_backward")
def _swiglu_backward(gates, ups, grad):
    assert all(x.is_contiguous() for x in (gates, ups, grad))
    results = torch.ops.aten.silu_backward(grad * ups, gates), grad * F.silu(gates), F.silu(gates) * ups
    for target, result in zip((gates, ups, grad), results, strict=True):
        target.copy_(result)


@stand_in("aten::histc")
def _histc(values, *args):
    """The CPU's takes no integers."""
    return torch.histc(values.double(), *args).to(values.dtype)
