"""What happens to each operator that is given a device tensor: CUDA's checks, the counts, and the computation."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.simulated_cuda.card import (
    current,
    is_pinned,
    map_leaves,
    on_card,
    plain_cpu,
    storage_of,
    tensors_in,
    thread,
)

aten = torch.ops.aten

STAND_INS = {}  # by an operator's name, such as "aten::mm.dtype": the CPU code for one that only CUDA has
META = {}  # by an operator's name: what gives its results' shapes, where torch's own meta kernel does not
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_local_scalar_dense"}
_SMALL = 1 << 20  # bytes. Without numbers, larger copies leave their target's pages untouched


def stand_in(name):
    return lambda function: STAND_INS.setdefault(name, function)


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it then calls the operator on its shard
        kwargs, card = kwargs or {}, current.card
        with torch._C.DisableTorchFunction():
            if card is None or thread.bypass:
                return op(*args, **kwargs)
            given = tensors_in((args, kwargs))
            placed = [on_card(tensor) for tensor in given]
            if not any(placed) and not (thread.place == "cuda" or (thread.on_card and _is_factory(op, given))):
                return op(*args, **kwargs)
            if _is_composite(op):  # under inference mode these arrive whole
                with self:
                    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if op is aten.copy_.default and not all(placed):
                return copy_across(*args, **kwargs)
            if op is aten.lift_fresh.default:  # a Python value, such as a list of indices, that torch has made a tensor
                if given[0].ndim:
                    card.block("copy to the device")
                    card.adopt(given[0])
                return op(*args)
            if thread.place == "cpu":  # such as empty_like(x, device="cpu")
                return op(*args, **kwargs)
            if is_view(op):
                return op(*args, **kwargs)
            _check(op, args, given, placed)
            if thread.capture:
                return thread.capture.record(op, args, kwargs)
            if op.overloadpacket.__name__ not in _NO_KERNEL:
                card.launches[op.name()] += 1
            return card.adopt(compute(op, args, kwargs))


def compute(op, args, kwargs):
    if not current.card.numbers:
        return without_numbers(op, args, kwargs)
    if current.card.interpret and op.namespace == "realsys":
        return op(*args, **kwargs)
    return STAND_INS.get(op.name(), op)(*args, **kwargs)


def copy_across(target, source, non_blocking=False):
    """Between the host and the device. It is queued only if it is asked to be, and the host's side is pinned."""
    card, upward = current.card, on_card(target)
    with torch._C.DisableTorchFunction():
        _check_mapped(target if upward else source)
        if thread.capture:
            raise RuntimeError("a copy between host and device was captured: a replay would repeat its old address")
        card.launches["copy to the device" if upward else "copy to the host"] += 1
        card.copied["to device" if upward else "to host"] += source.nbytes
        queued = non_blocking and is_pinned(source if upward else target)
        if not queued:
            card.block("copy to the device" if upward else "copy to the host")
        with plain_cpu():
            if not card.numbers:
                return target.zero_() if target.nbytes < _SMALL and not upward else target
            if queued and not upward:
                card.queue_download(target, source)
            else:
                target.detach().copy_(source.detach())
    return target


def _check(op, args, given, placed):
    card, name = current.card, op.overloadpacket.__name__
    if any(placed) and any(tensor.ndim and not there for tensor, there in zip(given, placed, strict=True)):
        if name not in _INDEXING or not placed[0] or (name != "index" and args[2].ndim and not on_card(args[2])):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({op.name()})")
        card.block("copy of indices to the device")
    for tensor, there in zip(given, placed, strict=True):
        if there:
            _check_mapped(tensor)
    if name in _INDEXING:
        reads = any(index.dtype is torch.bool for index in tensors_in(args[1]))
    else:
        reads = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    if reads and any(placed):
        card.block(name)


def _check_mapped(tensor):
    if not storage_of(tensor).allocation.mapped():
        raise RuntimeError("CUDA error: an illegal memory access was encountered (the memory is not mapped)")


def _is_factory(op, given):
    return not given or op is aten.lift_fresh.default


@functools.cache
def _is_composite(op):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and op.name() not in STAND_INS and has("CompositeImplicitAutograd") and not has("CPU")


@functools.cache
def is_view(op):
    changes_shape = torch.Tag.inplace_view in op.tags and "resize" not in op.name()
    return op.is_view or changes_shape or op is aten._unsafe_view.default or op is aten.record_stream.default


def written_by(op, args, kwargs):
    """The arguments that `op` writes to."""
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return [named.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def skipped(op, args, kwargs):
    """What an operator that writes to its arguments returns, without running it."""
    results = written_by(op, args, kwargs)[: len(op._schema.returns)]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def without_numbers(op, args, kwargs):
    """Results of the right shapes, whose pages are never touched."""
    if op is aten._local_scalar_dense.default:
        return False if args[0].dtype is torch.bool else 0.0 if args[0].is_floating_point() else 0
    if op in (aten.equal.default, aten.allclose.default):
        return True
    if op._schema.is_mutable:
        return op(*args, **kwargs) if "resize" in op.name() else skipped(op, args, kwargs)
    key = repr(map_leaves(lambda x: (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x, (op, args, kwargs)))
    if key not in _shapes:
        args, kwargs = map_leaves(_to_meta, (args, kwargs))
        _shapes[key] = META.get(op.name(), op)(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return map_leaves(lambda x: _empty(x, "cpu") if torch.is_tensor(x) else x, _shapes[key])


_shapes = {}  # meta kernels are slow, and every layer repeats the shapes of the first


def _to_meta(value):
    return _empty(value, "meta") if torch.is_tensor(value) else value


def _empty(like, device):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
