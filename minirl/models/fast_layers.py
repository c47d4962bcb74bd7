"""Faster `forward`s for common modules. Each is used only once it has matched the module's own.

Every family in transformers has classes of its own, so a module is recognised by its looks. That is
a guess, which is then checked numerically, in values and in gradients.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minirl.models import selfcheck, sharding
from minirl.models.attention import Unsupported
from minirl.ops.cpu import accumulating_in_place, embedding, is_cpu_float32, linear, lora_linear, rms_norm, swiglu
from minirl.patching import patched

# The sizes of a check's input rows. Small ones show another epsilon, and large ones a clamp.
_SCALES = (1e-3, 1.0, 1.0, 30.0) * 3
_MOST_ROWS = 4096  # of a weight in a check. A whole vocabulary would take seconds, and show no more


class _Candidate(NamedTuple):
    """A faster `forward` that a module might use, and the input to check it with."""

    forward: Callable[..., Tensor]
    width: int | None  # or None for token ids
    dtype: torch.dtype


def use_fast_layers(
    model: Any,
    name: str,
    *,
    gradients: bool,
    verdicts: dict[str, bool] | None = None,
) -> list[nn.Module]:
    """Give the model's modules the faster `forward`s that prove equal, and return those modules.

    With `gradients`, those must be equal too. `verdicts` keeps what was proved, for a later call.
    """
    if verdicts is None:
        verdicts = {}
    device = model.device
    dtype = model.get_input_embeddings().weight.dtype
    changed = []
    # Children come first, so that each module is proved with its children as they will be.
    for path, module in reversed(list(model.named_modules())):
        if "forward" in vars(module):
            continue
        candidate = _candidate(path, module, device, dtype)
        if candidate is None:
            continue
        signature = _signature(module, candidate)
        if signature not in verdicts:
            check = partial(_check, module, candidate, device, gradients=gradients)
            with torch.autocast(device.type, enabled=False), sharding.gathered(module):
                reason = selfcheck.failure_of(check)
            selfcheck.report_fallback(name, reason, f"its own {type(module).__name__}")
            verdicts[signature] = reason is None
        if verdicts[signature]:
            # A bound method follows its module into a deep copy, which a closure would not.
            module.forward = MethodType(candidate.forward, module)
            changed.append(module)
    return changed


# The faster forwards


def _gelu(self: nn.Module, x: Tensor) -> Tensor:
    """Return GPT-2's GELU, by one operation in place of eight."""
    return nn.functional.gelu(x, approximate="tanh")


def _cpu_kernels_apply(x: Tensor, weight: Tensor) -> bool:
    """Return whether to use `ops.cpu`. The compiler fuses a module's own operations better."""
    return is_cpu_float32(x, weight) and not torch.compiler.is_compiling()


def _cpu_linear(self: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, self.weight, self.bias)


def _cpu_conv1d(self: Any, x: Tensor) -> Tensor:
    return linear(x, self.weight.T, self.bias)


def _cpu_embedding(self: nn.Embedding, ids: Tensor) -> Tensor:
    plain = self.max_norm is None and not self.scale_grad_by_freq and not self.sparse
    if plain and _cpu_kernels_apply(self.weight, self.weight):
        return embedding(ids, self.weight, self.padding_idx)
    return nn.Embedding.forward(self, ids)


def _cpu_rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    fits = self.weight.shape == hidden_states.shape[-1:]
    if fits and _cpu_kernels_apply(hidden_states, self.weight):
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)
    return type(self).forward(self, hidden_states)


def _cpu_gated_mlp(self: Any, x: Tensor) -> Tensor:
    if _cpu_kernels_apply(x, x):
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
    return type(self).forward(self, x)


def _cpu_lora(self: Any, x: Tensor) -> Tensor:
    base = self.base_layer
    if self.disable_adapters:
        return base(x)
    applies = _cpu_kernels_apply(x, base.weight) and x.dim() >= 2
    if not applies or any(weight.requires_grad for weight in base.parameters()):
        return type(self).forward(self, x)
    weight = base.weight.T if self.fan_in_fan_out else base.weight
    down = self.lora_A.default.weight
    up = self.lora_B.default.weight
    return lora_linear(x, weight, base.bias, down, up, self.scaling["default"])


def _cuda_rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    """Return the norm by one CUDA kernel in place of eight."""
    weight = self.weight
    if torch.compiler.is_compiling():
        return type(self).forward(self, hidden_states)
    if weight.shape != hidden_states.shape[-1:] or weight.dtype != hidden_states.dtype:
        return type(self).forward(self, hidden_states)
    with torch.autocast("cuda", enabled=False):
        return nn.functional.rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon)


def _gpu_lora(self: Any, x: Tensor) -> Tensor:
    """Return LoRA's output, with no extra pass over a wide tensor.

    peft would cast `x` to float32 and back, and scale the wide output. Here the narrow one is.
    """
    out = self.base_layer(x)
    if self.disable_adapters:
        return out
    narrow = self.lora_A.default(x.to(out.dtype)) * self.scaling["default"]
    return out + self.lora_B.default(narrow)


def _gpu_lora_matrix(self: nn.Linear, x: Tensor) -> Tensor:
    """Return one of LoRA's two products, with the small matrix cast in place of the input."""
    return nn.functional.linear(x, self.weight.to(x.dtype))


# Which module might use which


def _candidate(path: str, module: Any, device: torch.device, dtype: torch.dtype) -> _Candidate | None:
    """Return the faster `forward` that the module looks like it could use, if there is one."""
    from transformers.activations import NewGELUActivation

    if type(module) is NewGELUActivation:
        return _Candidate(_gelu, 64, dtype)
    if device.type == "cpu":
        return _cpu_candidate(module, dtype)
    is_lora_matrix = path.endswith(("lora_A.default", "lora_B.default"))
    if type(module) is nn.Linear and is_lora_matrix and module.bias is None:
        return _Candidate(_gpu_lora_matrix, module.in_features, module.weight.dtype)
    if device.type == "cuda" and _is_rms_norm(module):
        return _Candidate(_cuda_rms_norm, len(module.weight), module.weight.dtype)
    if is_plain_lora(module):
        return _Candidate(_gpu_lora, module.in_features, dtype)
    return None


def _cpu_candidate(module: Any, dtype: torch.dtype) -> _Candidate | None:
    from transformers.pytorch_utils import Conv1D

    weight = module._parameters.get("weight")
    if weight is not None:
        dtype = weight.dtype
    if dtype != torch.float32:
        return None
    if is_plain_lora(module) and type(module.base_layer) in (nn.Linear, Conv1D):
        return _Candidate(_cpu_lora, module.in_features, dtype)
    if type(module) is nn.Embedding:
        return _Candidate(_cpu_embedding, None, dtype)
    if type(module) is nn.Linear:
        return _Candidate(_cpu_linear, weight.shape[1], dtype)
    if type(module) is Conv1D:
        return _Candidate(_cpu_conv1d, weight.shape[0], dtype)
    if _is_rms_norm(module):
        return _Candidate(_cpu_rms_norm, len(weight), dtype)
    if _is_gated_mlp(module):
        return _Candidate(_cpu_gated_mlp, module.gate_proj.in_features, dtype)
    return None


def is_plain_lora(module: Any) -> bool:
    """Return whether the module is peft's linear layer with one unmerged adapter, of no variant."""
    module_class = type(module)
    if module_class.__module__ not in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb"):
        return False
    if module_class.__name__ not in ("Linear", "Linear4bit") or list(module.lora_A) != ["default"]:
        return False
    return not module.lora_variant and not module.merged and module.lora_B.default.bias is None


def _is_rms_norm(module: Any) -> bool:
    if not type(module).__name__.endswith("RMSNorm") or not hasattr(module, "variance_epsilon"):
        return False
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 1 and _arguments(module) == ["hidden_states"]


def _is_gated_mlp(module: Any) -> bool:
    from transformers.activations import SiLUActivation

    if set(module._modules) != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    return _arguments(module) == ["x"] and type(module.act_fn) in (SiLUActivation, nn.SiLU)


def _arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


# The check


def _signature(module: nn.Module, candidate: _Candidate) -> str:
    """Return a key that modules share only if they compute the same function of their weights."""
    simple = int | float | str | None
    options = {name: value for name, value in vars(module).items() if isinstance(value, simple)}
    weights = [(name, w.shape, w.dtype, w.requires_grad) for name, w in module.named_parameters()]
    return f"{id(type(module))} {candidate} {options} {weights}"


def _check(module: Any, candidate: _Candidate, device: torch.device, *, gradients: bool) -> None:
    """Raise `Unsupported` unless the candidate gives the module's own values and `gradients`.

    The module's weights and gradients, and torch's global generator, are left as they were.
    """
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    weights = _weights_to_check(module, normal)
    trains = {name: weight.requires_grad for name, weight in module.named_parameters()}
    scales = torch.tensor(_SCALES, device=device)[:, None]
    if candidate.width is None:
        last_token = len(weights["weight"]) - 1
        x = torch.tensor([0, 0, last_token, module.padding_idx or 0] * 3, device=device)
    else:
        x = (normal(len(scales), candidate.width) * scales).to(candidate.dtype)
    with torch.no_grad():
        own = torch.func.functional_call(module, weights, x)
    # Values and gradients are divided by these, so that every row counts alike.
    row_norms = own.float().norm(dim=1, keepdim=True).clamp(min=1e-12)
    upstream = normal(*own.shape) / row_norms

    def results(*, backward: bool, in_place: bool = False) -> dict[str, Tensor]:
        """Return the output as "values", and the gradients by the names of their tensors."""
        leaves = {name: w.detach().requires_grad_(trains[name]) for name, w in weights.items()}
        inputs = x.detach().requires_grad_(x.is_floating_point())
        accumulating = leaves.values() if in_place else ()
        with torch.set_grad_enabled(backward), accumulating_in_place(accumulating):
            out = torch.func.functional_call(module, leaves, inputs)
            if out.requires_grad:
                out.backward(upstream.to(out.dtype))
        found = {"values": out.detach() / row_norms}
        for name, leaf in [*leaves.items(), ("input", inputs)]:
            if leaf.grad is not None:
                found[name] = leaf.grad
        return found

    def compare(ours: dict[str, Tensor], names: list[str]) -> None:
        for name in names:
            if name not in ours or not selfcheck.is_close(ours[name], expected[name], tolerance):
                what = "values" if name == "values" else "gradients"
                raise Unsupported(f"gets other {what} from the faster one")

    tolerance = 1e-4 if candidate.dtype == torch.float32 else 0.03
    expected = results(backward=gradients)
    with patched(module, "forward", MethodType(candidate.forward, module)):
        compare(results(backward=False), ["values"])
        if gradients:
            compare(results(backward=True), list(expected))
            compare(results(backward=True, in_place=True), list(expected))


def _weights_to_check(module: Any, normal: Callable[..., Tensor]) -> dict[str, Tensor]:
    """Return stand-ins for the module's floating-point weights, by name."""
    weights = {}
    for name, weight in module.named_parameters():
        if not weight.is_floating_point():
            continue
        # A norm's ones and a new adapter's zeros would hide a mistake, so those are drawn anew.
        if weight.dim() == 1 or "lora_" in name:
            weight = 0.1 * normal(*weight.shape).to(weight.dtype)
        if type(module) in (nn.Linear, nn.Embedding):
            padding_row = getattr(module, "padding_idx", None) or 0
            weight = weight[: max(_MOST_ROWS, padding_row + 1)]
        weights[name] = weight
    return weights
