"""RMS norms and rotary embeddings in one pass over memory each, in place of transformers' five or six."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models import cpu
from realsys.models.cuda.transfer import upload
from realsys.models.decoder import text_stack
from realsys.models.trial import check_close, passes_trial

_ROTATE = "apply_rotary_pos_emb"

Norm = Callable[[Tensor, Tensor, float], Tensor]  # of an input, a weight and an epsilon


def layer_kernels(weight: Tensor) -> cpu.Kernels | None:
    """The kernels of layers.c, if they suit the model. `weight`'s last dimension must be its hidden size."""
    return cpu.kernels_for("layers", weight) if weight.shape[-1] >= cpu.NARROWEST else None


def use_fused_kernels(model: Any, device: torch.device | None = None) -> None:
    """Swap in fused kernels wherever a trial shows that they give the same results. Call before `use_fast_path`.

    `device` is where the model will run, if it is not there yet.
    """
    stack, device = text_stack(model), device or model.device
    if device.type == "cuda":
        if has_fused_norm(device, model.dtype):
            _replace_norms(stack, _fused_norm)
    elif layer_kernels(model.get_input_embeddings().weight):
        _replace_norms(stack, _norm)
        _replace_rotations(model, stack)


def _replace_norms(stack: Any, norm: Norm) -> None:
    for module in stack.modules():
        weight = getattr(module, "weight", None)
        if type(module).__name__.endswith("RMSNorm") and weight is not None and weight.ndim == 1 and _eps(module):
            replace_forward(module, functools.partial(_norm_forward, norm, _adds_one(module)), weight)


@torch.no_grad()
def _adds_one(module: Any) -> bool:
    """Whether a norm multiplies by 1 + weight, as Gemma's and Qwen3.5's do. A trial with large weights can't tell."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    zeros = torch.zeros_like(module.weight)
    return bool(torch.func.functional_call(module, {"weight": zeros}, (zeros[None, None] + 1,)).any())


def _norm_forward(norm: Norm, adds_one: bool, module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    if x.dtype is not weight.dtype or x.shape[-1] != len(weight) or (x.is_cpu and len(weight) % cpu.LANES):
        return type(module).forward(module, x)
    if not adds_one:
        return norm(x, weight, _eps(module))
    normed = norm(x, torch.ones_like(weight), _eps(module))
    return torch.addcmul(normed, normed, weight)  # in bfloat16, 1 + weight would round a small weight away


def _replace_rotations(model: Any, stack: Any) -> None:
    rotating = {
        module: forward for module in stack.modules() if (forward := _with_our_rotation(module.__class__, model.dtype))
    }
    row = torch.arange(4, device=model.device)[None]
    with torch.no_grad():
        expected = stack(input_ids=row, use_cache=False)[0]
        for module, forward in rotating.items():
            module.forward = functools.partial(forward, module)
        if not _agrees(lambda: stack(input_ids=row, use_cache=False)[0], expected, 5):
            for module in rotating:
                del module.forward


@torch.no_grad()
def replace_forward(module: Any, forward: Callable[[Any, Tensor], Tensor], weight: Tensor) -> None:
    """Replace the module's `forward`, if both agree on a test input of `weight`'s width and dtype."""
    if len(inspect.signature(module.forward).parameters) == 1:
        # Small inputs reveal a different epsilon, and large ones reveal clamping.
        x = (_noise(3, weight.shape[-1]) * torch.tensor([[1e-3], [1], [100]])).to(weight)[None]
        if _agrees(lambda: forward(module, x), module.forward(x)):
            module.forward = functools.partial(forward, module)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _agrees(compute: Callable[[], Tensor], expected: Tensor, slack: float = 1) -> bool:
    try:
        found = compute()
    except (TypeError, ValueError, RuntimeError):
        return False
    tolerance = slack * (1e-5 if expected.dtype is torch.float32 else 1e-2)
    alike = found.shape == expected.shape and found.dtype is expected.dtype
    return alike and float(((found - expected).norm(dim=-1) - tolerance * expected.norm(dim=-1)).max()) <= 0


def _eps(module: Any) -> float:
    return float(getattr(module, "variance_epsilon", None) or getattr(module, "eps", None) or 0)


def _run(name: str, x: Tensor, *args: Any) -> None:
    run = cpu.kernels_for("layers", x)
    assert run
    run(name, x, *args)


@functools.cache
def has_fused_norm(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> None:
        values, sides = upload(_noise(3, 8, 64), device, dtype), []
        for fused in (True, False):
            x, weight, grad = (each.to(dtype if fused else torch.float32, copy=True) for each in values)
            x, weight = x.requires_grad_(), weight[0].requires_grad_()
            out = F.rms_norm(x, [64], weight, 0.1) if fused else x * (x.square().mean(1, True) + 0.1).rsqrt() * weight
            sides.append([out, *torch.autograd.grad(out, (x, weight), grad)])
        for found, expected in zip(*sides, strict=True):
            check_close(found, expected, 1e-5 if dtype is torch.float32 else 2e-2)

    with torch.inference_mode(False), torch.enable_grad():
        return passes_trial("the fused RMS norm", "transformers' own runs", trial)


def _fused_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_Norm.apply if torch.is_grad_enabled() else _normed)(x.contiguous(), weight, eps)


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _run("norm", x, weight, out := torch.empty_like(x), x.numel() // len(weight), len(weight), eps)
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _normed(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        x_grad, sums = torch.empty_like(x), torch.zeros(torch.get_num_threads(), len(weight), dtype=torch.float32)
        _run("norm_back", x, weight, grad.contiguous(), x_grad, sums, x.numel() // len(weight), len(weight), ctx.eps)
        return x_grad, sums.sum(0), None


@functools.cache
def _with_our_rotation(kind: Any, dtype: torch.dtype) -> Callable[..., Any] | None:
    """A copy of an attention class's `forward` that calls our rotary kernel. The class itself is not patched.

    The supported hook, `kernels.kernelize`, is optional in transformers 5.18 and missing from families such as OLMo.
    benchmarks/rotary.py times both.
    """
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, types.FunctionType) or _ROTATE not in forward.__code__.co_names:
        return None
    if (original := forward.__globals__.get(_ROTATE)) is None:
        return None

    def rotate(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if options or len(args) != 4 or not all(_can_rotate(x, *args[2:], dtype) for x in args[:2]):
            return original(*args, **options)
        apply, angles = _Rotation.apply if torch.is_grad_enabled() else _rotated, [x.contiguous() for x in args[2:]]
        return apply(args[0], *angles), apply(args[1], *angles)

    q, k, cos, sin = _noise(4, 1, 1, 3, 2 * cpu.LANES).to(dtype)
    try:
        expected = torch.cat(original(q, k, cos[0], sin[0]))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return None
    if not _agrees(lambda: torch.cat(rotate(q, k, cos[0], sin[0])), expected):
        return None
    return with_globals(forward, {_ROTATE: rotate})


def with_globals(function: types.FunctionType, replaced: dict[str, Any]) -> Callable[..., Any]:
    """A copy of `function` in which some of its file's names mean something else."""
    names = function.__globals__ | replaced
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _can_rotate(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> bool:
    return (
        x.dtype is cos.dtype is sin.dtype is dtype
        and cos.shape == sin.shape == (len(x), *x.shape[2:])
        and x.ndim == 4
        and x.shape[3] % (2 * cpu.LANES) == 0
        and not cos.requires_grad
    )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> Tensor:
    """`x` is [batch, heads, tokens, size]. It is a transposed view already, so `contiguous` copies nothing."""
    batch, heads, tokens, size = x.shape
    x = x.transpose(1, 2).contiguous()
    _run("rotate", x, cos, sin, out := torch.empty_like(x), batch * tokens, heads, size // 2, back)
    return out.transpose(1, 2)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, back=True), None, None
