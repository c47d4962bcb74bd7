"""Stochastic rounding to bf16, which keeps on average what rounding to the nearest would lose."""

import torch
from torch import Tensor

from minirl.core import seeds
from minirl.core.batch import to_device
from minirl.models import selfcheck
from minirl.models.attention import Unsupported
from minirl.models.sharding import local


class Rounding:
    """Rounds by a stream of random numbers. Where it is `fused`, Triton kernels make those as they need them."""

    def __init__(self, device: torch.device, *, needed: bool) -> None:
        self.fused = False
        if needed and device.type == "cuda":
            reason = selfcheck.failure_of(lambda: _check_kernels(device))
            selfcheck.report_fallback("the optimizer", reason, "unfused updates of bf16 weights")
            self.fused = reason is None
        self.generator = torch.Generator("cpu" if self.fused else device)

    def next_seed(self) -> int:
        """Return the seed of one launch of a kernel."""
        return int(torch.randint(2**31, (), generator=self.generator, device="cpu"))

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """Return `x + addend` in bf16, rounded up or down at random so that the mean is right. May overwrite `x`."""
        if self.fused:
            from minirl.ops.cuda import bf16_updates

            out = torch.empty_like(x, dtype=torch.bfloat16, memory_format=torch.contiguous_format)
            bf16_updates.round_into(local(out), local(x), local(addend), self.next_seed())
            return out
        noise = torch.randint(2**16, x.shape, generator=self.generator, dtype=torch.int32, device=x.device)
        total = x.float() if addend is None else x.float().add_(addend)
        bits = total.view(torch.int32).clamp_(max=0x7FC00000)  # CUDA's NaN is all ones, and would overflow to 0
        return bits.add_(noise).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


@torch.no_grad()
def _check_kernels(device: torch.device) -> None:
    """Raise unless the kernels give torch's results in float32, each rounded to a neighbour and without a bias."""
    selfcheck.require_triton(device)
    from minirl.ops.cuda import bf16_updates

    weight, grad, exp_avg, exp_avg_sq = to_device(seeds.generator(0).rand(4, 4000) + 1, device, torch.bfloat16)
    options: dict = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.5}
    exact = weight.float()
    exact.grad = grad.float() / 2
    state = {"exp_avg": exp_avg.float(), "exp_avg_sq": exp_avg_sq.float()}
    optimizer = torch.optim.AdamW([exact], **options)
    optimizer.state[exact] = state | {"step": torch.tensor(2.0, device="cpu")}
    optimizer.step()

    total = torch.empty_like(weight)
    exact_total = weight.float() + grad.float()
    bf16_updates.round_into(total, weight, grad, seed=1)
    bf16_updates.adamw(weight, grad, exp_avg, exp_avg_sq, step=3, grad_scale=0.5, seed=2, **options)
    for ours, own in zip((total, weight, exp_avg, exp_avg_sq), (exact_total, exact, *state.values()), strict=True):
        errors = (ours / own - 1) / torch.finfo(torch.bfloat16).eps
        if not (errors.abs().max() < 1.01 and errors.mean().abs() < 0.05):
            raise Unsupported("gets other results from the Triton kernels")
