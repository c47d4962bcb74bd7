"""Faster layers of a transformer, for float32 on a CPU.

They make fewer passes over memory than torch's own, and keep less for backward. `product` picks the
fastest matrix product for the processor and the shapes. Within `accumulating_in_place`, a weight's
gradient is added straight to its `grad`, where autograd would first make a tensor as large as the
weight.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

# Attributes that a weight has within `accumulating_in_place`, and within `prepacked`.
_IN_PLACE = "minirl_accumulates_in_place"
_PREPACKED = "minirl_prepacked"
_FEW_ROWS = range(4, 49)  # where swapping a product's sides won on both an Intel and an AMD CPU


# Matrix products.


@functools.cache
def prefers_onednn() -> bool:
    """Return whether to multiply with oneDNN, which is faster than MKL on AMD's AVX-512 processors.

    The variable MINIRL_ONEDNN overrides the choice.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    choice = os.environ.get("MINIRL_ONEDNN")
    if choice is not None:
        return choice == "1"
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()


def is_cpu_float32(x: Tensor, weight: Tensor) -> bool:
    """Return whether an operation on these two would run in float32 on a CPU."""
    both_float32 = x.dtype == weight.dtype == torch.float32
    return x.is_cpu and both_float32 and not torch.is_autocast_enabled("cpu")


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, for use where autograd is not recording."""
    if not is_cpu_float32(x, weight) or not x.numel():
        return functional.linear(x, weight, bias)
    if prefers_onednn():
        return _onednn_product(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    if rows in _FEW_ROWS and weight.is_contiguous():
        # MKL repacks its right-hand side in every call. In decoding, the weight is spared that.
        out = torch.mm(weight, x.reshape(rows, -1).T).T.contiguous().view(*x.shape[:-1], -1)
        return out if bias is None else out.add_(bias)
    return functional.linear(x, weight, bias)


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        bias = bias.contiguous()  # oneDNN ignores its strides
    if x.dim() == 2 and x.stride(0) == 1:
        # This is `x.contiguous()`, in a form in which torch transposes with all its threads.
        x = x.T[None, None].permute(0, 3, 1, 2).contiguous().view(x.shape)
    weight = getattr(weight, _PREPACKED, weight)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def add_product(total: Tensor, x: Tensor, weight: Tensor) -> None:
    """Add `x @ weight.T` to `total`, in place."""
    if is_cpu_float32(x, weight) and total.dtype == x.dtype and not prefers_onednn():
        total.addmm_(x, weight.T)
    else:
        total.add_(product(x, weight))


@contextlib.contextmanager
def prepacked(weights: Iterable[Tensor]) -> Iterator[None]:
    """Have `product` read copies of `weights` in oneDNN's own layout. The weights must not change.

    Otherwise oneDNN makes such a copy in each call.
    """
    with contextlib.ExitStack() as undo:
        for weight in set(weights):
            if is_cpu_float32(weight, weight) and prefers_onednn() and weight.numel():
                packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
                setattr(weight, _PREPACKED, packed)
                undo.callback(delattr, weight, _PREPACKED)
        yield


# Accumulating gradients in place.


@contextlib.contextmanager
def accumulating_in_place(weights: Iterable[Tensor]) -> Iterator[None]:
    """Let the layers here add the gradients of `weights` straight to their `grad`.

    Use it around a plain `backward()`. `torch.autograd.grad` would not see those gradients.
    """
    marked = set()
    for weight in weights:
        is_trained = weight.is_leaf and weight.requires_grad
        if is_trained and weight.is_cpu and weight.dtype == torch.float32:
            setattr(weight, _IN_PLACE, True)
            marked.add(weight)
    try:
        yield
    finally:
        for weight in marked:
            delattr(weight, _IN_PLACE)


def grad_buffer(weight: Tensor) -> Tensor | None:
    """Return the tensor to add `weight`'s gradient to, or None if autograd must be given it."""
    if not hasattr(weight, _IN_PLACE):
        return None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:  # only autograd calls these
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


# The layers. Those that could return a view detach it, since models change results in place, and
# autograd forbids that for a view that comes out of a custom function.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `torch.nn.functional.linear` does."""
    if not is_cpu_float32(x, weight) or x.dim() < 2:
        return functional.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        return _opaque_product(x, weight, bias)
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias)
    return product(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_weight = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if needs_weight else None, weight)
        ctx.leaf = weight  # under checkpointing, what was saved comes back as another tensor
        return product(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leaf_grad = grad_buffer(ctx.leaf) if ctx.needs_input_grad[1] else None
        return _linear_gradients(ctx, grad, product, leaf_grad)


def _linear_gradients(
    ctx: Any, grad: Tensor, multiply: Callable[..., Tensor], leaf_grad: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """Return the gradients of a linear layer's input, weight and bias.

    Given `leaf_grad`, the weight's gradient is added to that and is not returned.
    """
    x, weight = ctx.saved_tensors
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    needs_bias = any(ctx.needs_input_grad[2:])  # a custom op has no entry for a bias of None
    grad = grad.contiguous()
    flat_grad = grad.flatten(0, -2)
    if leaf_grad is not None:
        add_product(leaf_grad, flat_grad.T, x.flatten(0, -2).T)
    grad_x = multiply(grad, weight.T, None) if needs_x else None
    grad_weight = None
    if needs_weight and leaf_grad is None:
        grad_weight = multiply(flat_grad.T, x.flatten(0, -2).T, None)
    grad_bias = flat_grad.sum(0) if needs_bias else None
    return grad_x, grad_weight, grad_bias


@torch.library.custom_op("minirl::product", mutates_args=())
def _opaque_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `product`, hidden from the compiler, which would swap it for torch's default one."""
    return product(x, weight, bias).detach()


@_opaque_product.register_fake
def _opaque_product_shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_opaque_product.register_autograd(
    lambda ctx, grad: _linear_gradients(ctx, grad, _opaque_product),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
)


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Return `linear(x, weight, bias) + scale * x @ a.T @ b.T` (LoRA, Hu et al. 2021).

    The weight and the bias are frozen. The adapter's product is added into the layer's own, here
    and in backward, so no other tensor is as wide as those.
    """
    return _LoraLinear.apply(x, weight, bias, a, b, scale)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
    ) -> Tensor:
        out = product(x, weight, bias).detach()
        low_rank = torch.mm(x.flatten(0, -2), a.T).mul_(scale)
        out.view(-1, len(b)).addmm_(low_rank, b.T)
        ctx.save_for_backward(x, low_rank, weight, a, b)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, weight, a, b = ctx.saved_tensors
        grad = grad.flatten(0, -2).contiguous()
        grad_low_rank = torch.mm(grad, b).mul_(ctx.scale)
        grad_b = torch.mm(low_rank.T, grad).T
        grad_a = torch.mm(grad_low_rank.T, x.flatten(0, -2))
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = product(grad, weight.T).addmm_(grad_low_rank, a).view(x.shape)
        return grad_x, None, None, grad_a, grad_b, None


def embedding(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Return `weight[ids]`. The row `padding` gets no gradient."""
    return _Embedding.apply(ids, weight, padding)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.leaf = weight
        ctx.padding = padding
        return functional.embedding(ids, weight).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        ids = ctx.saved_tensors[0].reshape(-1)
        grad = grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:
            is_real = ids != ctx.padding
            ids = ids[is_real]
            grad = grad[is_real]
        leaf_grad = grad_buffer(ctx.leaf)
        if leaf_grad is None:
            return None, torch.zeros_like(ctx.leaf).index_add_(0, ids, grad), None
        leaf_grad.index_add_(0, ids, grad)
        return None, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `x / sqrt(mean(x^2) + eps) * weight` (Zhang and Sennrich 2019)."""
    if torch.is_grad_enabled():
        return _RMSNorm.apply(x, weight, eps)
    out, _ = _rms_norm_and_scale(x, weight, eps)
    return out


def _rms_norm_and_scale(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the norm's output, and the factor [..., 1] by which it scaled each row of `x`."""
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    scale = mean_square.add_(eps).rsqrt_()
    return (x * scale).mul_(weight), scale


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _rms_norm_and_scale(x, weight, eps)
        ctx.save_for_backward(x, weight, scale.contiguous())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        # torch has one fused kernel for LayerNorm's backward. Told that the mean was 0, it is off
        # only by the mean's own gradient, which is one number for each row and is added back.
        mean = torch.zeros_like(scale)
        wanted = [True, ctx.needs_input_grad[1], False]  # the input's, the weight's, a bias's
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, mean, scale, weight, None, wanted
        )
        grad_x.addcmul_((grad @ weight)[..., None], scale, value=1 / len(weight))
        return grad_x, grad_weight, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up` (Shazeer 2020)."""
    if torch.is_grad_enabled():
        return _SwiGLU.apply(gate, up)
    return functional.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    """Computes `silu(gate)` again in backward, where autograd would keep it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_silu = grad * up
        grad_gate = torch.ops.aten.silu_backward.grad_input(grad_silu, gate, grad_input=grad_silu)
        grad_up = functional.silu(gate).mul_(grad)
        return grad_gate, grad_up
