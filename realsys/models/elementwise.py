"""RMS norms and rotary embeddings in fewer passes over memory, for a CPU, on which each pass costs its full time."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from realsys.models.vision import text_stack

_ROTATE = "apply_rotary_pos_emb"


def use_fewer_passes(model: Any) -> None:
    """Change each module of which a trial shows the same results. The model must not be on layouts yet."""
    stack = text_stack(model)
    for module in stack.modules():
        weight = getattr(module, "weight", None)
        if type(module).__name__.endswith("RMSNorm") and weight is not None and weight.ndim == 1 and _eps(module):
            replace_forward(module, _norm, weight)
    rotating = {module: forward for module in stack.modules() if (forward := _with_our_rotation(module.__class__))}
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
    """If it gives what the module's own does. The input is as wide as `weight`, and of its dtype."""
    if len(inspect.signature(module.forward).parameters) == 1:
        # Small values show an epsilon, and large ones a clamp.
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
    return alike and bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _eps(module: Any) -> float | None:
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)


def _norm(module: Any, x: Tensor) -> Tensor:
    if x.dtype is not module.weight.dtype:
        return type(module).forward(module, x)
    if torch.is_grad_enabled():
        return _Norm.apply(x, module.weight, _eps(module))
    return _normed(x, module.weight, _eps(module))[0]


def _normed(x: Tensor, weight: Tensor, eps: Any) -> tuple[Tensor, Tensor]:
    exact = x.float()
    scale = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * scale if exact is x else exact.mul_(scale).to(x.dtype)).mul_(weight), scale


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _normed(x, weight, eps)
        ctx.save_for_backward(x, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        # Only a layer norm has a fused kernel. With a mean of 0 it differs by one term, which is added back.
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, wanted
        )
        return x_grad.add_((scale * (grad @ weight)[..., None] / len(weight)).to(x.dtype)), weight_grad, None


@functools.cache
def _with_our_rotation(kind: Any) -> Callable[..., Any] | None:
    """An attention class's own `forward`, with one global changed for it alone: other models keep transformers'."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, types.FunctionType) or _ROTATE not in forward.__code__.co_names:
        return None
    if (theirs := forward.__globals__.get(_ROTATE)) is None:
        return None

    def rotate(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if options or len(args) != 4 or args[0].shape[-2:] != args[2].shape[-2:] or args[0].dtype is not args[2].dtype:
            return theirs(*args, **options)
        q, k, cos, sin = args
        turn = _Rotation.apply if torch.is_grad_enabled() else _rotated
        return turn(q, cos[:, None], sin[:, None]), turn(k, cos[:, None], sin[:, None])

    q, k, cos, sin = _noise(4, 1, 1, 3, 8)
    try:
        expected = torch.cat(theirs(q, k, cos[0], sin[0]))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return None
    if not _agrees(lambda: torch.cat(rotate(q, k, cos[0], sin[0])), expected):
        return None
    names = forward.__globals__ | {_ROTATE: rotate}
    ours = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    ours.__kwdefaults__ = forward.__kwdefaults__
    return ours


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> Tensor:
    out, half, sign = x * cos, x.shape[-1] // 2, -1 if back else 1
    first, second = (sin[..., half:], sin[..., :half]) if back else (sin[..., :half], sin[..., half:])
    out[..., :half].addcmul_(x[..., half:], first, value=-sign)
    out[..., half:].addcmul_(x[..., :half], second, value=sign)
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, back=True), None, None
