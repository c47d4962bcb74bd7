"""What one eager operation asks of a card: a launch, the bytes it must read and write, and its products."""

import math
from typing import NamedTuple

import torch

FREE = {"empty", "empty_strided", "resize_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
_GATHERS = {"index", "index_select", "gather", "searchsorted"}
_SCATTERS = {"index_copy_", "index_add_", "_index_put_impl_", "scatter_", "scatter_add_"}


class Cost(NamedTuple):
    launches: int = 0
    traffic: int = 0  # or a function that gives it
    flops: int = 0
    scratch: int = 0  # bytes held only while it runs
    unaligned: tuple = ()


def size(tensor):
    """A broadcast dimension is read once."""
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def of_operation(name, inputs, mutated, outputs):
    """`inputs` has the tensor arguments in order, `mutated` among them. `outputs` has the new tensors."""
    if name in FREE:
        return Cost()
    read, written = [size(x) for x in inputs], sum(map(size, [*mutated, *outputs]))
    if name in _OVERWRITES:
        read[0] = 0
    elif name in _GATHERS:
        read[0] = min(read[0], written)
    elif name in _SCATTERS:
        read[0] = written = min(read[0], max(read[1:]))
    elif not name.endswith("_"):
        read = [size(x) for x in inputs if not any(x is out for out in mutated)]
    if name not in ("mm", "addmm", "addmm_", "bmm"):
        return Cost(1, sum(read) + written)
    left, right = inputs[name.startswith("add") :][:2]
    rows = [max(x.stride()[-2:]) for x in (left, right, *outputs) if min(x.shape[-2:]) > 1]
    off = left.dtype != torch.float32 and any(length % 8 for length in rows)
    unaligned = (f"{tuple(left.shape)} x {tuple(right.shape)}",) * off
    return Cost(1, sum(read) + written, 2 * left.numel() * right.shape[-1], unaligned=unaligned)
