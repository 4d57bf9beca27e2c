"""What Python sees of a device tensor: its `device`, moves to and from the host, and what it may not do."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from support.simulated_cuda.card import CUDA, current, is_pinned, on_card, storage_of, tensors_in, thread, thread_state
from support.simulated_cuda.operators import copy_across

REPLACED = {}  # torch functions for which CUDA picks another operator than the CPU does, and what to call instead
_ATTRIBUTES = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_ATTRIBUTES[Tensor.get_device] = 0


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, card = dict(kwargs or {}), current.card
        if card is None or thread.bypass or function is torch._C._nn._parse_to or function is torch.device:
            return function(*args, **kwargs)
        if function in _ATTRIBUTES:
            return _ATTRIBUTES[function] if on_card(args[0]) else function(*args)
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return _move(function, *args, **kwargs)
        if function is Tensor.is_pinned:
            return is_pinned(args[0])
        if function is Tensor.pin_memory:
            assert not on_card(args[0]), "only CPU tensors can be pinned"
            return args[0] if is_pinned(args[0]) else _pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return _pin(function(*args, **kwargs))
        place = None if kwargs.get("device") is None else torch.device(kwargs["device"]).type
        if function in (torch.tensor, torch.as_tensor):
            if hasattr(args[0], "__cuda_array_interface__") and not torch.is_tensor(args[0]):
                return card.driver.view(args[0])
            if torch.is_tensor(args[0]) and place:
                return _move(Tensor.to, args[0], kwargs["device"], kwargs.get("dtype"))
            if place == "cuda":
                return _move(Tensor.cuda, function(*args, **kwargs | {"device": "cpu"}))
        if place == "cuda":
            kwargs["device"] = "cpu"
        there = any(map(on_card, tensors_in((args, kwargs))))
        if there and function in (Tensor.numpy, Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
        if there and function is Tensor.tolist:
            return _move(Tensor.cpu, args[0].detach()).tolist()
        with thread_state(place=place and ("cuda" if place == "cuda" else "cpu"), on_card=there):
            return (REPLACED.get(function, function) if there else function)(*args, **kwargs)


def _pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def _move(function, tensor, *args, copy=False, **kwargs):
    to_card, dtype, non_blocking = function is Tensor.cuda, None, kwargs.get("non_blocking", False)
    if function is Tensor.to and args and torch.is_tensor(args[0]):
        to_card, dtype = on_card(args[0]), args[0].dtype
    elif function is Tensor.to:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            with thread_state(place="cpu"):
                return function(tensor, *args, **kwargs)
        to_card = on_card(tensor) if device is None else device.type == "cuda"
    with thread_state(place=None, on_card=False):
        if to_card == on_card(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        return _Move.apply(tensor, to_card, dtype or tensor.dtype, non_blocking)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_card, dtype, non_blocking):
        ctx.source = "cpu" if to_card else CUDA, tensor.dtype
        with thread_state(bypass=True):
            moved = torch.empty_like(tensor, dtype=dtype, device="cpu")
        if to_card:
            current.card.adopt(moved)
        elif non_blocking:
            _pin(moved)
        return copy_across(moved, tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _move(Tensor.to, grad, *ctx.source), None, None, None
