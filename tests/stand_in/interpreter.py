"""Triton's interpreter, which runs a kernel's own code on the host, made to round as a card and to watch memory."""

import functools
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.stand_in.card import allocation_at
from tests.stand_in.graphs import FreedMemory
from tests.stand_in.launching import each, tensors

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_run = interpreter.InterpretedFunction.run
_arguments = []  # the start and the size of the memory of each, which in a replay may be the graph's own
read, written = Counter(), Counter()  # bytes, by the address at which their allocation starts


def _in_float32(handle):
    """The interpreter holds bf16 as integers, and would multiply those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(cast, builder, source, target):
    if target.scalar != tl.bfloat16:
        return cast(builder, _in_float32(source), target)
    nearest = torch.tensor(_in_float32(source).data).bfloat16()
    return Handle(nearest.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _dot(dot, builder, left, right, *rest):
    return dot(builder, _in_float32(left), _in_float32(right), *rest)


def _watch(counter, pointers, mask):
    """Counts an access, which must lie within one tensor that is alive."""
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        width = pointers.get_element_ty().primitive_bitwidth // 8
        first = int(addresses.min())
        start, size = next(((at, size) for at, size in _arguments if at <= first < at + size), allocation_at(first))
        if not size or addresses.max() + width > start + size:
            raise FreedMemory("a Triton kernel uses memory that has been freed, or lies outside its tensors")
        counter[start] += addresses.size * width


def _load(load, builder, pointers, mask, *rest):
    _watch(read, pointers, mask)
    return load(builder, pointers, mask, *rest)


def _store(store, builder, pointers, value, mask, *rest):
    _watch(written, pointers, mask)
    return store(builder, pointers, value, mask, *rest)


def _patch_language_once(patch):
    """The interpreter patches all of Triton's language for each call of a function, which is most of its time."""
    patched = set()

    def once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            tl.tensor.__index__ = lambda x: x.handle.data.item()  # Triton 3.6's fails under numpy 2.4
        return SimpleNamespace(restore=lambda: None)

    return once


def run(kernel, grid, arguments):
    arguments = each(torch.Tensor.detach, arguments)
    _arguments[:] = [(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors(arguments)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a card says nothing of a NaN
        _run(kernel, grid=grid, warmup=False, **arguments)


def install():
    changes = {"cast_impl": _cast, "create_dot": _dot, "create_masked_load": _load, "create_masked_store": _store}
    for name, change in changes.items():
        setattr(Builder, name, _method(functools.partial(change, getattr(Builder, name))))
    Builder.get_bf16 = lambda builder, value: builder.cast_impl(builder.get_fp32(value), tl.bfloat16)
    interpreter._patch_lang = _patch_language_once(interpreter._patch_lang)


def _method(function):
    return lambda builder, *args: function(builder, *args)
