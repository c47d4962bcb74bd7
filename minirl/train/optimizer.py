"""The optimizer, its schedule, and updates that bf16 weights do not lose."""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minirl import console, plugins, seeds
from minirl.config.settings import OptimizerSettings
from minirl.data.batch import to_device
from minirl.errors import Diverged, InputError, first_line
from minirl.files import digest
from minirl.models import selfcheck
from minirl.models.attention import Unsupported
from minirl.models.quantization import require_bitsandbytes
from minirl.models.sharding import is_sharded, local, shaped_like, unsharded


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


BITSANDBYTES = {"adamw_8bit": "AdamW8bit", "paged_adamw": "PagedAdamW32bit", "paged_adamw_8bit": "PagedAdamW8bit"}
FILE = "state.pt"


def schedule(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The share of the peak rate at `step`, counted from 1. No step has a rate of 0."""
    warmup = settings.warmup_steps or math.ceil(round(settings.warmup_ratio * steps, 6))  # 0.07 * 100 is above 7
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        settings.schedule
    ]


def optimizer_class(name: str) -> Callable[..., torch.optim.Optimizer]:
    if name == "adamw":
        return torch.optim.AdamW
    if name in BITSANDBYTES:
        return getattr(require_bitsandbytes(f"optimizer.name={name}").optim, BITSANDBYTES[name])
    if "." not in name and ":" not in name:
        raise InputError(f"optimizer.name must be adamw, {', '.join(BITSANDBYTES)} or an import path, not {name!r}")
    return plugins.attribute(name, "optimizer.name")


def _accumulate(parameter: Callable[[], Any], rounded: Callable[..., Tensor], grad: Tensor) -> Tensor:
    """A plain bf16 sum would lose a micro-batch's share once the total is a few hundred times larger."""
    total, parameter().grad = parameter().grad, None  # autograd takes what is returned as the new total
    return grad if total is None else rounded(total, addend=grad)


class ParameterGroup(NamedTuple):
    """One trained model's weights by name, and its peak rate."""

    parameters: dict[str, nn.Parameter]
    lr: float


class Optimizer:
    def __init__(self, settings: OptimizerSettings, models: list[ParameterGroup], seed: int) -> None:
        self.parameters = {name: p for named, _ in models for name, p in named.items()}
        self.seed, self.num_updates = seed, 0  # updates so far
        self.version = 0  # rises before anything changes, so that a caller can tell whether all is as it was
        groups: list[dict[str, Any]] = []
        for named, lr in models:
            for decays, sharded in ((True, False), (False, False), (True, True), (False, True)):
                members = [p for p in named.values() if (p.dim() > 1, is_sharded(p)) == (decays, sharded)]
                if members:
                    groups.append({"params": members, "lr": lr, "weight_decay": settings.weight_decay * decays})
        self.peak_lrs = [group["lr"] for group in groups]
        self.bf16_moments = settings.name == "adamw"  # other optimizers choose their state's precision themselves
        options = ({"fused": True} if settings.name == "adamw" else {}) | settings.args
        options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
        try:
            self.inner = optimizer_class(settings.name)(groups, **{"lr": settings.lr} | options)
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"optimizer: {settings.name} refuses its arguments: {first_line(error)}") from error
        # Any other may count its steps, or pool figures over the weights, and so must see them all in one call.
        self._separable = type(self.inner).__module__.startswith(("torch.optim.", "bitsandbytes."))
        self._counters: list[dict[str, Any]] | None = None  # the groups' numbers, as the update in backward found them
        if settings.in_backward and not self._separable:
            console.warn(
                f"optimizer.in_backward calls the step() of {settings.name} once for each weight. That is right only "
                "if it treats each weight alone, and keeps its counts in its state or its groups"
            )
        self._names = {p: name for name, p in self.parameters.items()}
        device = next(iter(self._names)).device
        bf16 = [parameter for parameter in self._names if parameter.dtype == torch.bfloat16]
        self._rounded = Rounding(device, needed=bool(bf16))
        # The weights that the fused kernel updates, each with its group.
        self._fused = {
            parameter: group
            for group in self.inner.param_groups
            if self._rounded.fused and self.bf16_moments and not (group["amsgrad"] or group["maximize"])
            for parameter in group["params"]
            if parameter.dtype == torch.bfloat16 and parameter.is_contiguous()
        }
        for parameter in bf16:
            parameter.register_hook(functools.partial(_accumulate, weakref.ref(parameter), self._rounded))

    def scale_rates(self, scale: float) -> None:
        for group, peak in zip(self.inner.param_groups, self.peak_lrs, strict=True):
            group["lr"] = group["lr"].fill_(peak * scale) if isinstance(group["lr"], Tensor) else peak * scale

    def end_update(self) -> None:
        self.num_updates, self.version = self.num_updates + 1, self.version + 1
        self._counters = None

    def weights_are_finite(self) -> bool:
        """Of this process's share."""
        return bool(torch.stack([local(p.detach()).isfinite().all() for p in self.parameters.values()]).all())

    def zero_grad(self) -> None:
        self._reseed("gradients")
        for parameter in self.parameters.values():
            parameter.grad = None

    def _reseed(self, purpose: str) -> None:
        """The same numbers on every process and after every resume, with nothing to save."""
        seed = int(digest(f"{self.seed} {self.num_updates} {purpose}".encode())[:15], 16)
        self._rounded.generator.manual_seed(seed)

    @torch.no_grad()
    def step(self, among: Iterable[nn.Parameter] | None = None, *, grad_scale: float = 1.0) -> None:
        """Update the parameters that have a gradient, by that times `grad_scale`, and free it."""
        self.version += 1
        ready = [p for p in (self.parameters.values() if among is None else among) if p.grad is not None]
        for parameter in ready:
            if parameter in self._fused:
                self._step_fused(parameter, grad_scale)
        ready = [parameter for parameter in ready if parameter not in self._fused]
        if ready and grad_scale != 1:
            torch._foreach_mul_([local(parameter.grad) for parameter in ready], grad_scale)
        if among is not None and not self._separable:
            self._rewind_counters()
        singly = {p: p.grad for p in ready if p.dtype == torch.bfloat16 and self._separable}
        for parameter in singly:
            parameter.grad = None
        if together := [parameter for parameter in ready if parameter not in singly]:
            self._step_in_float32(together)
        while singly:  # so that only one float32 copy is alive at a time
            parameter, grad = singly.popitem()
            parameter.grad, grad = grad, None
            self._step_in_float32([parameter])

    def _step_fused(self, parameter: Any, grad_scale: float) -> None:
        """AdamW in one pass. The state is laid out as torch's, so a run can go on under either."""
        from minirl.ops.cuda import bf16_updates

        state = self.inner.state[parameter]
        group = self._fused[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] += 1
        self._reseed(self._names[parameter])
        bf16_updates.adamw(
            *map(local, (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])),
            **{key: group[key] for key in ("lr", "betas", "eps", "weight_decay")},
            step=float(state["step"]),
            grad_scale=grad_scale,
            seed=self._rounded.next_seed(),
        )
        parameter.grad = None

    def _rewind_counters(self) -> None:
        """Each weight of one update finds the groups as the first did, so that a count rises once."""
        groups = self.inner.param_groups
        self._counters = self._counters or [{k: v for k, v in g.items() if k != "params"} for g in groups]
        for group, counters in zip(groups, self._counters, strict=True):
            weights = group["params"]
            group.clear()
            group.update(copy.deepcopy(counters), params=weights)

    def _step_in_float32(self, parameters: list[Any]) -> None:
        """bf16 weights are then rounded at random, since rounding to the nearest would undo a small update."""
        bf16 = {parameter: parameter.data for parameter in parameters if parameter.dtype == torch.bfloat16}
        moments = ("exp_avg", "exp_avg_sq") if self.bf16_moments else ()
        for parameter, weight in bf16.items():
            state, grad = self.inner.state[parameter], parameter.grad.float()
            state.update({key: state[key].float() for key in moments if key in state})
            parameter.data = weight.float()
            parameter.grad, grad = grad, None
        try:
            self.inner.step()
        except (RuntimeError, OverflowError) as error:
            if isinstance(error, RuntimeError) and "without overflow" not in str(error):
                raise
            raise Diverged("the update is too large for float32") from error
        for parameter in parameters:
            parameter.grad = None
        for parameter, weight in bf16.items():
            self._reseed(self._names[parameter])
            state = self.inner.state[parameter]
            parameter.data = weight.copy_(self._rounded(parameter.data))
            state.update({key: self._rounded(state[key]) for key in moments})

    def save(self, folder: Path | None) -> None:
        """By the parameters' names, and whole, so that it loads under any sharding."""
        state = {
            name: unsharded(self.inner.state.get(p, {}), keep=folder is not None) for name, p in self.parameters.items()
        }
        # Some optimizers keep running values in their groups.
        plain = int | float | Tensor
        groups = {
            self._names[p]: {key: value for key, value in group.items() if isinstance(value, plain)}
            for group in self.inner.param_groups
            for p in group["params"]
        }
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with (folder / FILE).open("wb") as file:
                    torch.save({"count": self.num_updates, "state": state, "groups": groups}, file)
            except RuntimeError as error:  # torch fails again as it closes the archive, and hides the cause
                raise error.__context__ or error from None

    def load(self, folder: Path) -> None:
        # Not load_state_dict, which would round every state to its parameter's precision.
        saved = torch.load(folder / FILE, map_location="cpu", weights_only=True)
        self.num_updates = saved["count"]
        for group in self.inner.param_groups:
            group.update(saved["groups"][self._names[group["params"][0]]])
            for parameter in group["params"]:
                state = saved["state"].pop(self._names[parameter])
                self.inner.state[parameter] = {k: self._place(k, v, parameter, group) for k, v in state.items()}

    def _place(self, key: str, value: Any, parameter: nn.Parameter, group: dict[str, Any]) -> Any:
        counts_on_device = (group.get("fused") or group.get("capturable")) and parameter not in self._fused
        if not isinstance(value, Tensor) or (key == "step" and not counts_on_device):
            return value
        if key in ("state1", "state2") and getattr(self.inner, "is_paged", False):
            return self.inner.get_state_buffer(parameter, dtype=value.dtype).copy_(value)  # type: ignore[attr-defined]
        return shaped_like(value.to(parameter.device), parameter)
