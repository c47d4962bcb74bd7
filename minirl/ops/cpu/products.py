"""Matrix products in the form that is fastest in float32 on a CPU. Elsewhere they are torch's own.

torch sends float32 to MKL, which uses only half the vector width of AMD processors that have AVX-512. oneDNN
uses all of it. The choice rests on the processor alone, never on a timing, so that it is the same each time a run is
resumed. MINIRL_ONEDNN=0 or 1 overrides it.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minirl.ops.cpu.accumulation import grad_buffer

_FEW_ROWS = range(4, 49)  # where swapping the sides won on both an Intel and an AMD processor
_PREPACKED = "minirl_prepacked"


@functools.cache
def prefers_onednn() -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    if (choice := os.environ.get("MINIRL_ONEDNN")) is not None:
        return choice == "1"
    cpu = Path("/proc/cpuinfo")
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu.exists() and "AuthenticAMD" in cpu.read_text()


def is_cpu_float32(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for use where autograd is not recording."""
    if is_cpu_float32(x, weight) and x.numel():
        if prefers_onednn():
            bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
            if x.dim() == 2 and x.stride(0) == 1:  # in this form, torch transposes with all its threads
                x = x.T[None, None].permute(0, 3, 1, 2).contiguous().view(x.shape)
            return torch.ops.mkldnn._linear_pointwise(x, getattr(weight, _PREPACKED, weight), bias, "none", [], "")
        if x.numel() // x.shape[-1] in _FEW_ROWS and weight.is_contiguous():
            # MKL repacks its right-hand side in every call. While decoding, that should not be the weight.
            out = torch.mm(weight, x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
            return out if bias is None else out.add_(bias)
    return torch.nn.functional.linear(x, weight, bias)


@contextlib.contextmanager
def prepacked(weights: Iterable[Tensor]) -> Iterator[None]:
    """`product` reads copies in oneDNN's own layout, which it would else make in each call. They must not change."""
    with contextlib.ExitStack() as undo:
        for weight in set(weights):
            if is_cpu_float32(weight, weight) and prefers_onednn() and weight.numel():
                setattr(weight, _PREPACKED, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32))
                undo.callback(delattr, weight, _PREPACKED)
        yield


def add_product(total: Tensor, x: Tensor, weight: Tensor) -> None:
    """`total += x @ weight.T`."""
    if is_cpu_float32(x, weight) and total.dtype == x.dtype and not prefers_onednn():
        total.addmm_(x, weight.T)
    else:
        total.add_(product(x, weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.weight = weight  # under checkpointing, what was saved comes back as another tensor
        return product(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _linear_gradients(ctx, grad, product, grad_buffer(ctx.weight) if ctx.needs_input_grad[1] else None)


def _linear_gradients(
    ctx: Any, grad: Tensor, multiply: Callable[..., Tensor], total: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """Given a `total`, the weight's gradient is added to that and not returned."""
    x, weight = ctx.saved_tensors
    grad, needed = grad.contiguous(), (*ctx.needs_input_grad, False)
    flat = grad.flatten(0, -2)
    if total is not None:
        add_product(total, flat.T, x.flatten(0, -2).T)
    return (
        multiply(grad, weight.T, None) if needed[0] else None,
        multiply(flat.T, x.flatten(0, -2).T, None) if needed[1] and total is None else None,
        flat.sum(0) if needed[2] else None,
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if not is_cpu_float32(x, weight) or x.dim() < 2:
        return torch.nn.functional.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        return _opaque_product(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else product(x, weight, bias)


@torch.library.custom_op("minirl::product", mutates_args=())
def _opaque_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The compiler would swap our matrix product for torch's default one. It cannot see into this."""
    return product(x, weight, bias).detach()


@_opaque_product.register_fake
def _shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_opaque_product.register_autograd(
    lambda ctx, grad: _linear_gradients(ctx, grad, _opaque_product),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
)
