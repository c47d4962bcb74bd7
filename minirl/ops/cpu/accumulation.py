"""Backward passes that add straight into a weight's `.grad`.

Autograd would make each micro-batch's gradient as a tensor of its own, and add that. On a CPU, moving all the weights'
worth of memory three more times takes a tenth of a micro-batch's time.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_MARK = "minirl_accumulates_in_place"


@contextlib.contextmanager
def accumulating_in_place(weights: Iterable[Tensor]) -> Iterator[None]:
    """For around a plain `backward()`. `torch.autograd.grad` would not see these weights' gradients."""
    marked = {w for w in weights if w.is_cpu and w.dtype == torch.float32 and w.is_leaf and w.requires_grad}
    for weight in marked:
        setattr(weight, _MARK, True)
    try:
        yield
    finally:
        for weight in marked:
            delattr(weight, _MARK)


def grad_buffer(weight: Tensor) -> Tensor | None:
    """What to add `weight`'s gradient to, or None if it must be returned to autograd."""
    if not hasattr(weight, _MARK) or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
