"""Matrix products whose results are never rounded to half precision."""

import torch
from torch import Tensor

from minirl.ops.cpu.products import product


def operand_dtype(x: Tensor) -> torch.dtype:
    """What to give `wide_product` in place of `x`. Only CUDA can multiply half precision into float32."""
    device = x.device.type
    autocast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    if x.is_cuda and (dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)):
        return dtype
    return torch.promote_types(dtype, torch.float32)


def wide_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`product` of two matrices, whose result is never rounded to half precision. Call it outside autocast."""
    if x.element_size() >= 4:
        return product(x, weight, None if bias is None else bias.to(x.dtype))
    out = torch.mm(x, weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)
