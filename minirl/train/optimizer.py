"""The optimizer, its learning-rate schedule, and updates that bf16 weights do not lose.

A bf16 number has 8 bits of precision, so a small update that is rounded to the nearest changes
nothing. Weights in bf16 are therefore updated in float32 and rounded stochastically, which is right
on average, and needs no float32 copy of the model.
"""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from minirl import console, plugins, seeds
from minirl.config.settings import OptimizerSettings
from minirl.data.batch import to_device
from minirl.errors import Diverged, InputError, first_line
from minirl.files import digest
from minirl.models import selfcheck
from minirl.models.attention import Unsupported
from minirl.models.quantization import require_bitsandbytes
from minirl.models.sharding import is_sharded, local, placed_like, whole_pieces

BITSANDBYTES = {
    "adamw_8bit": "AdamW8bit",
    "paged_adamw": "PagedAdamW32bit",
    "paged_adamw_8bit": "PagedAdamW8bit",
}
FILE = "state.pt"


def schedule(settings: OptimizerSettings, step: int, steps: int) -> float:
    """Return the share of the peak learning rate at `step`, counted from 1. It is never 0."""
    # Without the rounding, a ratio of 0.07 of 100 steps would be a little above 7, and give 8.
    warmup = settings.warmup_steps or math.ceil(round(settings.warmup_ratio * steps, 6))
    if step <= warmup:
        return step / warmup
    if settings.schedule == "constant":
        return 1.0
    progress = (step - 1 - warmup) / (steps - warmup)
    if settings.schedule == "linear":
        return 1 - progress
    return (1 + math.cos(math.pi * progress)) / 2


def optimizer_class(name: str) -> Callable[..., torch.optim.Optimizer]:
    """Return the class that `optimizer.name` stands for."""
    if name == "adamw":
        return torch.optim.AdamW
    if name in BITSANDBYTES:
        bitsandbytes = require_bitsandbytes(f"optimizer.name={name}")
        return getattr(bitsandbytes.optim, BITSANDBYTES[name])
    if "." not in name and ":" not in name:
        raise InputError(f"optimizer.name must be adamw, {', '.join(BITSANDBYTES)} or an import path, not {name!r}")
    return plugins.attribute(name, "optimizer.name")


class ParameterGroup(NamedTuple):
    """One trained model's weights by name, and its peak learning rate."""

    parameters: dict[str, nn.Parameter]
    lr: float


class Optimizer:
    """Updates the weights of all trained models with `inner`, the configured optimizer."""

    def __init__(
        self,
        settings: OptimizerSettings,
        models: list[ParameterGroup],
        seed: int,
    ) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        for model in models:
            self.parameters |= model.parameters
        self._names = {parameter: name for name, parameter in self.parameters.items()}
        self.seed = seed
        self.num_updates = 0
        # This rises before anything changes, so that a caller can tell whether all is as it was.
        self.version = 0

        groups = _torch_groups(models, settings.weight_decay)
        self.peak_lrs = [group["lr"] for group in groups]
        self.inner = _build_optimizer(settings, groups)
        self.bf16_moments = settings.name == "adamw"  # the others choose their state's precision

        # These treat each weight alone. Any other optimizer may count its steps, or pool figures
        # over the weights, and so must see them all in one call.
        self._separable = type(self.inner).__module__.startswith(("torch.optim.", "bitsandbytes."))
        self._groups_before_update: list[dict[str, Any]] | None = None
        if settings.in_backward and not self._separable:
            console.warn(
                f"optimizer.in_backward calls the step() of {settings.name} once for each weight. "
                "That is right only if it treats each weight alone, and keeps its counts in its "
                "state or its groups"
            )

        device = next(iter(self._names)).device
        bf16 = [parameter for parameter in self._names if parameter.dtype == torch.bfloat16]
        self._round = Rounding(device, needed=bool(bf16))
        self._fused_groups = self._find_fused_weights()
        for parameter in bf16:
            # The reference is weak, or a weight and its hook would keep each other alive.
            hook = functools.partial(_accumulate_gradient, weakref.ref(parameter), self._round)
            parameter.register_hook(hook)

    def _find_fused_weights(self) -> dict[Tensor, dict[str, Any]]:
        """Return the weights that the Triton kernel updates, each with its group."""
        if not (self._round.fused and self.bf16_moments):
            return {}
        fused = {}
        for group in self.inner.param_groups:
            if group["amsgrad"] or group["maximize"]:  # the kernel lacks these options
                continue
            for parameter in group["params"]:
                if parameter.dtype == torch.bfloat16 and parameter.is_contiguous():
                    fused[parameter] = group
        return fused

    def scale_rates(self, scale: float) -> None:
        """Set every learning rate to `scale` times its peak."""
        for group, peak in zip(self.inner.param_groups, self.peak_lrs, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak * scale)
            else:
                group["lr"] = peak * scale

    def zero_grad(self) -> None:
        self._reseed("gradients")  # they are rounded at random too, as they add up
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, among: Iterable[nn.Parameter] | None = None, *, grad_scale: float = 1.0) -> None:
        """Update the weights that have a gradient, by that times `grad_scale`, and free it.

        With `among`, only those weights are updated, and one update may take several calls.
        """
        self.version += 1
        candidates = self.parameters.values() if among is None else among
        unfused = []
        for parameter in candidates:
            if parameter.grad is None:
                continue
            if parameter in self._fused_groups:
                self._step_fused(parameter, grad_scale)
            else:
                unfused.append(parameter)
        if unfused and grad_scale != 1:
            torch._foreach_mul_([local(parameter.grad) for parameter in unfused], grad_scale)
        if among is not None and not self._separable:
            self._rewind_groups()

        # Where they can, bf16 weights step one by one, so that only one has a float32 copy at a
        # time. `inner` updates every weight that has a gradient, so theirs are held back until
        # their turn.
        held_back = {}
        together = []
        for parameter in unfused:
            if parameter.dtype == torch.bfloat16 and self._separable:
                held_back[parameter] = parameter.grad
                parameter.grad = None
            else:
                together.append(parameter)
        if together:
            self._step_in_float32(together)
        for parameter in reversed(list(held_back)):
            parameter.grad = held_back.pop(parameter)
            self._step_in_float32([parameter])

    def end_update(self) -> None:
        """Count an update, after its one or several calls of `step`, or none if it was skipped."""
        self.num_updates += 1
        self.version += 1
        self._groups_before_update = None

    def weights_are_finite(self) -> bool:
        """Return whether this process's share of the weights has no NaN and no infinity."""
        finite = [local(weight.detach()).isfinite().all() for weight in self.parameters.values()]
        return bool(torch.stack(finite).all())

    def _reseed(self, purpose: str) -> None:
        """Seed the rounding, alike on every process and after a resume, with nothing to save."""
        key = digest(f"{self.seed} {self.num_updates} {purpose}".encode())
        self._round.generator.manual_seed(int(key[:15], 16))

    def _step_fused(self, parameter: Any, grad_scale: float) -> None:
        """Take AdamW's step in one kernel. It keeps torch's state, so either can resume."""
        from minirl.ops.cuda import bf16_updates

        state = self.inner.state[parameter]
        group = self._fused_groups[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] += 1
        self._reseed(self._names[parameter])
        bf16_updates.adamw(
            local(parameter),
            local(parameter.grad),
            local(state["exp_avg"]),
            local(state["exp_avg_sq"]),
            step=float(state["step"]),
            lr=group["lr"],
            betas=group["betas"],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            grad_scale=grad_scale,
            seed=self._round.next_seed(),
        )
        parameter.grad = None

    def _step_in_float32(self, parameters: list[Any]) -> None:
        """Step `inner`. bf16 weights are widened for that, and rounded stochastically after."""
        moments = ("exp_avg", "exp_avg_sq") if self.bf16_moments else ()
        bf16_data = {}
        for parameter in parameters:
            if parameter.dtype == torch.bfloat16:
                bf16_data[parameter] = parameter.data
                self._widen(parameter, moments)
        try:
            self.inner.step()
        except (RuntimeError, OverflowError) as error:
            if isinstance(error, RuntimeError) and "without overflow" not in str(error):
                raise
            raise Diverged("the update is too large for float32") from error
        for parameter in parameters:
            parameter.grad = None
        for parameter, data in bf16_data.items():
            self._reseed(self._names[parameter])
            parameter.data = data.copy_(self._round(parameter.data))
            state = self.inner.state[parameter]
            for key in moments:
                state[key] = self._round(state[key])

    def _widen(self, parameter: Any, moments: tuple[str, ...]) -> None:
        """Put a weight, its gradient and its `moments` into float32."""
        state = self.inner.state[parameter]
        for key in moments:
            if key in state:
                state[key] = state[key].float()
        grad = parameter.grad.float()
        parameter.data = parameter.data.float()
        parameter.grad = grad

    def _rewind_groups(self) -> None:
        """Give each call of one update the groups that its first call found.

        A step count that an optimizer keeps in its groups then rises once, and not once per weight.
        """
        groups = self.inner.param_groups
        if self._groups_before_update is None:
            self._groups_before_update = [_without_params(group) for group in groups]
        for group, before in zip(groups, self._groups_before_update, strict=True):
            weights = group["params"]
            group.clear()
            group.update(copy.deepcopy(before), params=weights)

    def save(self, folder: Path | None) -> None:
        """Write the state whole and by the weights' names, so that it loads under any sharding.

        Every process must call this, to gather the shards, and the one with a `folder` writes. What
        was sharded goes into a file for each layer.
        """
        entries = {}
        for name, parameter in self.parameters.items():
            for key, value in self.inner.state.get(parameter, {}).items():
                entries[f"{name}:{key}"] = value
        for number, piece in enumerate(whole_pieces(entries)):
            if folder is not None and number:
                save_file(piece, folder / f"layer-{number:05d}.safetensors")
            elif folder is not None:
                self._save_unsharded(piece, folder)

    def _save_unsharded(self, entries: dict[str, Any], folder: Path) -> None:
        state: dict[str, dict[str, Any]] = {name: {} for name in self.parameters}
        _sort_by_weight(entries, state)
        groups = {}
        for group in self.inner.param_groups:
            for parameter in group["params"]:
                groups[self._names[parameter]] = _numbers_of(group)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with (folder / FILE).open("wb") as file:
                torch.save({"count": self.num_updates, "state": state, "groups": groups}, file)
        except RuntimeError as error:
            # After a failed write, torch fails again as it closes the archive, and hides the cause.
            raise error.__context__ or error from None

    def load(self, folder: Path) -> None:
        """Restore what `save` wrote. `load_state_dict` would round it to the weights' type."""
        saved = torch.load(folder / FILE, map_location="cpu", weights_only=True, mmap=True)
        for path in folder.glob("layer-*.safetensors"):  # the files are mapped, and only a share is read
            _sort_by_weight(load_file(path), saved["state"])
        self.num_updates = saved["count"]
        for group in self.inner.param_groups:
            first_name = self._names[group["params"][0]]
            group.update(copy.deepcopy(saved["groups"][first_name]))
            for parameter in group["params"]:
                state = {}
                for key, value in saved["state"].pop(self._names[parameter]).items():
                    state[key] = self._place(key, value, parameter, group)
                self.inner.state[parameter] = state

    def _place(self, key: str, value: Any, parameter: nn.Parameter, group: dict[str, Any]) -> Any:
        """Return one entry of a weight's saved state, in the memory where its update expects it."""
        if not isinstance(value, Tensor):
            return value
        if key == "step":  # only torch's fused and capturable optimizers count on the device
            on_device = group.get("fused") or group.get("capturable")
            if not on_device or parameter in self._fused_groups:
                return value.clone()
        inner: Any = self.inner  # a paged optimizer of bitsandbytes allocates its own moments
        if key in ("state1", "state2") and getattr(inner, "is_paged", False):
            return inner.get_state_buffer(parameter, dtype=value.dtype).copy_(value)
        return placed_like(value, parameter)


def _sort_by_weight(entries: dict[str, Any], state: dict[str, dict[str, Any]]) -> None:
    """Put entries that are named `weight:key` into their weights' `state`."""
    for entry, value in entries.items():
        name, _, key = entry.partition(":")
        state[name][key] = value


def _torch_groups(models: list[ParameterGroup], weight_decay: float) -> list[dict[str, Any]]:
    """Return torch's parameter groups.

    Matrices decay, and biases and norms do not. Sharded weights have groups of their own, since one
    fused step cannot take both kinds of tensor.
    """
    groups = []
    for model in models:
        for sharded in (False, True):
            weights = [each for each in model.parameters.values() if is_sharded(each) == sharded]
            matrices = [weight for weight in weights if weight.dim() > 1]
            vectors = [weight for weight in weights if weight.dim() <= 1]
            if matrices:
                groups.append({"params": matrices, "lr": model.lr, "weight_decay": weight_decay})
            if vectors:
                groups.append({"params": vectors, "lr": model.lr, "weight_decay": 0.0})
    return groups


def _build_optimizer(
    settings: OptimizerSettings,
    groups: list[dict[str, Any]],
) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": settings.lr}
    if settings.name == "adamw":
        options["fused"] = True
    for key, value in settings.args.items():
        options[key] = tuple(value) if isinstance(value, list) else value  # YAML has no tuples
    try:
        return optimizer_class(settings.name)(groups, **options)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"optimizer: {settings.name} refuses its arguments: {first_line(error)}") from error


def _without_params(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _numbers_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's numbers. They are saved, since some optimizers keep running values there."""
    return {key: value for key, value in group.items() if isinstance(value, int | float | Tensor)}


class Rounding:
    """Stochastic rounding to bf16, by the random numbers of `generator`.

    Where it is `fused`, Triton kernels make the random bits as they need them, and `generator`
    gives only their seeds. `needed` says whether it is worth checking that the kernels work.
    """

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
        """Return `x + addend` in bf16, rounded up or down at random. It may overwrite `x`."""
        if self.fused:
            from minirl.ops.cuda import bf16_updates

            out = torch.empty_like(x, dtype=torch.bfloat16, memory_format=torch.contiguous_format)
            bf16_updates.round_into(local(out), local(x), local(addend), self.next_seed())
            return out
        # bf16 is the upper half of float32. Noise that is added to the lower half carries over into
        # it just often enough to make the mean right.
        noise = torch.randint(2**16, x.shape, generator=self.generator, dtype=torch.int32, device=x.device)
        total = x.float() if addend is None else x.float().add_(addend)
        bits = total.view(torch.int32)
        bits.clamp_(max=0x7FC00000)  # CUDA's NaN is all ones, and would overflow to 0
        bits.add_(noise).bitwise_and_(-(2**16))
        return bits.view(torch.float32).bfloat16()


def _accumulate_gradient(
    parameter_ref: Callable[[], Any],
    rounding: Rounding,
    grad: Tensor,
) -> Tensor:
    """Return a bf16 weight's gradient so far plus `grad`, which autograd takes as the new total.

    A plain bf16 sum would lose a micro-batch's share once the total is a few hundred times larger.
    """
    parameter = parameter_ref()
    total = parameter.grad
    parameter.grad = None
    return grad if total is None else rounding(total, addend=grad)


@torch.no_grad()
def _check_kernels(device: torch.device) -> None:
    """Raise unless the kernels give torch's float32 results, rounded without a bias."""
    selfcheck.require_triton(device)
    from minirl.ops.cuda import bf16_updates

    numbers = seeds.generator(0).rand(4, 4000) + 1
    weight, grad, exp_avg, exp_avg_sq = to_device(numbers, device, torch.bfloat16)
    options: dict[str, Any] = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.5}

    exact_sum = weight.float() + grad.float()
    exact_weight = weight.float()
    exact_weight.grad = grad.float() / 2
    exact_state = {
        "exp_avg": exp_avg.float(),
        "exp_avg_sq": exp_avg_sq.float(),
        "step": torch.tensor(2.0, device="cpu"),
    }
    optimizer = torch.optim.AdamW([exact_weight], **options)
    optimizer.state[exact_weight] = exact_state
    optimizer.step()

    rounded_sum = torch.empty_like(weight)
    bf16_updates.round_into(rounded_sum, weight, grad, seed=1)
    bf16_updates.adamw(weight, grad, exp_avg, exp_avg_sq, step=3, grad_scale=0.5, seed=2, **options)
    results = [
        (rounded_sum, exact_sum),
        (weight, exact_weight),
        (exp_avg, exact_state["exp_avg"]),
        (exp_avg_sq, exact_state["exp_avg_sq"]),
    ]
    for rounded, exact in results:
        errors = (rounded / exact - 1) / torch.finfo(torch.bfloat16).eps
        if not (errors.abs().max() < 1.01 and errors.mean().abs() < 0.05):
            raise Unsupported("gets other results from the Triton kernels")
