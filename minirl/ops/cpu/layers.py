"""Parts of a transformer in float32 on a CPU, with fewer passes over memory and less kept for backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minirl.ops.cpu.accumulation import grad_buffer
from minirl.ops.cpu.products import product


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
