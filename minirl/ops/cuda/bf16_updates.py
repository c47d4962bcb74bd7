"""Updates of bf16 tensors in one pass over memory.

They are computed in float32 and rounded stochastically, since rounding to the nearest bf16 number
would undo a small update.
"""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024  # entries for each program
# The fewest rounds of Philox that pass the usual tests of randomness (Salmon et al. 2011).
_ROUNDS = tl.constexpr(7)


@triton.jit
def _rounded(x: tl.tensor, random: tl.tensor) -> tl.tensor:
    """Return `x` in bf16, rounded up or down at random so that the mean is `x`.

    Random bits are added to the 16 that are cut off, and carry over as often as is fair.
    """
    # CUDA's NaN is all ones, and would overflow to 0.
    bits = tl.minimum(x.to(tl.int32, bitcast=True), 0x7FC00000)
    bits += (random & 0xFFFF).to(tl.int32)
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["seed"])
def round_sum(
    x: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    seed: int,
    TILE: tl.constexpr,
) -> None:
    """The kernel of `round_into`."""
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = places < size
    total = tl.load(x + places, mask=inside).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + places, mask=inside).to(tl.float32)
    tl.store(out + places, _rounded(total, tl.randint(seed, places, _ROUNDS)), mask=inside)


@triton.jit(do_not_specialize=["seed"])
def step_adamw(
    weights: tl.tensor,
    grads: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    size: tl.tensor,
    seed: int,
    grad_scale: float,
    mean_rate: float,
    square_rate: float,
    decay: float,
    step_size: float,
    square_correction: float,
    eps: float,
    TILE: tl.constexpr,
) -> None:
    """The kernel of `adamw`. `means` and `squares` are Adam's first and second moments."""
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = places < size
    weight = tl.load(weights + places, mask=inside).to(tl.float32)
    grad = tl.load(grads + places, mask=inside).to(tl.float32) * grad_scale
    mean = tl.load(means + places, mask=inside).to(tl.float32)
    square = tl.load(squares + places, mask=inside).to(tl.float32)

    mean += mean_rate * (grad - mean)
    square += square_rate * (grad * grad - square)
    weight -= decay * weight + step_size * mean / (tl.sqrt(square * square_correction) + eps)

    for_weight, for_mean, for_square, _ = tl.randint4x(seed, places, _ROUNDS)
    tl.store(weights + places, _rounded(weight, for_weight), mask=inside)
    tl.store(means + places, _rounded(mean, for_mean), mask=inside)
    tl.store(squares + places, _rounded(square, for_square), mask=inside)


def round_into(out: Tensor, x: Tensor, addend: Tensor | None, seed: int) -> None:
    """Write `x + addend` to the contiguous bf16 tensor `out`, which may be `x`."""
    if addend is not None:
        addend = addend.contiguous()
    grid = (triton.cdiv(x.numel(), _TILE),)
    round_sum[grid](x.contiguous(), addend, out, x.numel(), seed, _TILE)


def adamw(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: float,
    seed: int,
) -> None:
    """Take AdamW's update number `step` on `grad * grad_scale`, in place.

    It moves 14 bytes for each weight: four tensors are read, and three are written.
    """
    beta1, beta2 = betas
    grid = (triton.cdiv(weight.numel(), _TILE),)
    step_adamw[grid](
        weight,
        grad.contiguous(),
        exp_avg,
        exp_avg_sq,
        weight.numel(),
        seed,
        float(grad_scale),
        float(1 - beta1),
        float(1 - beta2),
        float(lr * weight_decay),
        float(lr / (1 - beta1**step)),
        float(1 / (1 - beta2**step)),
        float(eps),
        _TILE,
    )
