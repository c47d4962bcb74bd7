"""Parts of a transformer in float32 on a CPU, with fewer passes over memory and less kept for backward."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return torch.nn.functional.embedding(ids, weight).detach()  # a view could not be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        ids, grad = ctx.saved_tensors[0].reshape(-1), grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:
            ids, grad = ids[ids != ctx.padding], grad[ids != ctx.padding]
        if (total := grad_buffer(ctx.weight)) is None:
            return None, torch.zeros_like(ctx.weight).index_add_(0, ids, grad), None
        total.index_add_(0, ids, grad)
        return None, None, None


def embedding(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """`weight[ids]`. The row `padding` gets no gradient."""
    return _Embedding.apply(ids, weight, padding)


def _normalise(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * scale).mul_(weight), scale


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _normalise(x, weight, eps)
        ctx.save_for_backward(x, weight, scale.contiguous())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        # torch has one kernel for LayerNorm's backward. Told that the mean was 0, it is off by one number per row.
        (x, weight, scale), grad = ctx.saved_tensors, grad.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return grad_x.addcmul_((grad @ weight)[..., None], scale, value=1 / len(weight)), grad_weight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` (Zhang and Sennrich 2019)."""
    return _RMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normalise(x, weight, eps)[0]


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_silu = grad * up
        grad_gate = torch.ops.aten.silu_backward.grad_input(grad_silu, gate, grad_input=grad_silu)
        return grad_gate, torch.nn.functional.silu(gate).mul_(grad)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up` (Shazeer 2020)."""
    return _SwiGLU.apply(gate, up) if torch.is_grad_enabled() else torch.nn.functional.silu(gate).mul_(up)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        out = product(x, weight, bias).detach()  # a view could not be changed in place
        narrow = torch.mm(x.flatten(0, -2), a.T).mul_(scale)
        out.view(-1, len(b)).addmm_(narrow, b.T)
        ctx.save_for_backward(x, narrow, weight, a, b)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, weight, a, b = ctx.saved_tensors
        grad = grad.flatten(0, -2).contiguous()
        grad_narrow = torch.mm(grad, b).mul_(ctx.scale)
        grad_b = torch.mm(narrow.T, grad).T
        grad_a = torch.mm(grad_narrow.T, x.flatten(0, -2))
        grad_x = product(grad, weight.T).addmm_(grad_narrow, a).view(x.shape) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_a, grad_b, None


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`linear(x, weight, bias) + scale * x @ a.T @ b.T` for a frozen weight and bias (Hu et al. 2021).

    The adapter's product is added into the layer's own, here and in backward, so no other tensor is as wide as those.
    """
    return _LoraLinear.apply(x, weight, bias, a, b, scale)
