"""Backward passes that add straight into a weight's `.grad`.

Autograd would make each micro-batch's gradient as a tensor of its own, and add that. On a CPU, moving all the weights'
worth of memory three more times takes a tenth of a micro-batch's time.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

_allowed = False


@contextlib.contextmanager
def summing_in_place() -> Iterator[None]:
    """For around a plain `backward()`. `torch.autograd.grad` would not see these sums."""
    global _allowed
    before, _allowed = _allowed, True
    try:
        yield
    finally:
        _allowed = before


def running_sum(weight: Tensor) -> Tensor | None:
    """What to add `weight`'s gradient to, or None if it must be returned to autograd."""
    if not (_allowed and weight.is_leaf and weight.requires_grad and weight.is_cpu and weight.dtype == torch.float32):
        return None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
