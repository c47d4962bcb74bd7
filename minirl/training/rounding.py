"""Stochastic rounding to bf16, which keeps on average what rounding to the nearest would lose."""

from collections.abc import Callable

import torch
from torch import Tensor

from minirl.models import selfcheck
from minirl.models.attention import Unsupported
from minirl.models.sharding import is_sharded
from minirl.ops import fusion


def round_bits(x: Tensor, addend: Tensor | None, noise: Tensor) -> Tensor:
    x = x.to(torch.float32, copy=torch.compiler.is_compiling())
    bits = (x if addend is None else x.add_(addend)).view(torch.int32)
    return bits.add_(noise).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


def round_stochastically(
    x: Tensor, generator: torch.Generator, addend: Tensor | None = None, kernel: Callable[..., Tensor] = round_bits
) -> Tensor:
    """`x + addend` in float32 to bf16, up or down at random so that the mean is right. May overwrite `x`."""
    noise = torch.randint(2**16, x.shape, generator=generator, dtype=torch.int32, device=x.device)
    if kernel is round_bits or is_sharded(x):
        return round_bits(x, addend, noise)
    return kernel(x.flatten(), None if addend is None else addend.flatten(), noise.flatten()).view(x.shape)


def fused_rounding(device: torch.device) -> Callable[..., Tensor]:
    """`round_bits` as one pass over memory in place of five, if that gives the same bits."""
    kernel = fusion.compiled(round_bits)

    def check() -> None:
        x = torch.linspace(-3, 3, 2**20, device=device)  # kernels are laid out for the size that they first see
        for given, addend in (x, None), (x.bfloat16(), (x / 300).bfloat16()):
            ours, own = (
                round_stochastically(given.clone(), torch.Generator(device).manual_seed(0), addend, function)
                for function in (kernel, round_bits)
            )
            if (ours != own).any():
                raise Unsupported("gives other bits when compiled")

    with torch.no_grad():
        reason = selfcheck.failure_of(check)
    selfcheck.report_fallback("the optimizer", reason, "uncompiled rounding")
    return round_bits if reason else kernel
