"""Faster `forward`s for common modules. Each is used only once it has matched the module's own, numerically."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from minirl.models import selfcheck
from minirl.models.attention import Unsupported
from minirl.ops.cpu import accumulating_in_place, embedding, is_cpu_float32, linear, lora_linear, rms_norm, swiglu

# The sizes of the inputs' rows. Small ones show another epsilon, and large ones a clamp.
_SCALES = (1e-3, 1.0, 1.0, 30.0) * 3
_MOST_ROWS = 4096


def _linear(self: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, self.weight, self.bias)


def _conv1d(self: Any, x: Tensor) -> Tensor:
    return linear(x, self.weight.T, self.bias)


def _gelu(self: nn.Module, x: Tensor) -> Tensor:
    return nn.functional.gelu(x, approximate="tanh")  # one operation in place of eight


def _applies(x: Tensor, weight: Tensor) -> bool:
    """The compiler fuses a module's own operations better."""
    return is_cpu_float32(x, weight) and not torch.compiler.is_compiling()


def _embedding(self: nn.Embedding, ids: Tensor) -> Tensor:
    plain = self.max_norm is None and not self.scale_grad_by_freq and not self.sparse
    if plain and _applies(self.weight, self.weight):
        return embedding(ids, self.weight, self.padding_idx)
    return nn.Embedding.forward(self, ids)


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if self.weight.shape == hidden_states.shape[-1:] and _applies(hidden_states, self.weight):
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)
    return type(self).forward(self, hidden_states)


def _fused_rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    """One CUDA kernel in place of eight."""
    weight = self.weight
    if torch.compiler.is_compiling() or (weight.shape, weight.dtype) != (hidden_states.shape[-1:], hidden_states.dtype):
        return type(self).forward(self, hidden_states)
    with torch.autocast("cuda", enabled=False):
        return nn.functional.rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon)


def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    if _applies(x, x):
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
    return type(self).forward(self, x)


def _lora(self: Any, x: Tensor) -> Tensor:
    """peft would cast `x` to float32 and back, and scale the wide output. Here only narrow tensors get such passes."""
    out = self.base_layer(x)
    if self.disable_adapters:
        return out
    return out + self.lora_B.default(self.lora_A.default(x.to(out.dtype)) * self.scaling["default"])


def _cpu_lora(self: Any, x: Tensor) -> Tensor:
    base = self.base_layer
    if self.disable_adapters:
        return base(x)
    if not _applies(x, base.weight) or x.dim() < 2 or any(p.requires_grad for p in base.parameters()):
        return type(self).forward(self, x)
    weight = base.weight.T if self.fan_in_fan_out else base.weight
    adapter = self.lora_A.default.weight, self.lora_B.default.weight, self.scaling["default"]
    return lora_linear(x, weight, base.bias, *adapter)


def _adapter(self: nn.Linear, x: Tensor) -> Tensor:
    return nn.functional.linear(x, self.weight.to(x.dtype))


def is_plain_lora(module: Any) -> bool:
    if type(module).__module__ not in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb"):
        return False
    linear = type(module).__name__ in ("Linear", "Linear4bit") and list(module.lora_A) == ["default"]
    return linear and not module.lora_variant and not module.merged and module.lora_B.default.bias is None


def _is_rms_norm(module: Any) -> bool:
    weight = module._parameters.get("weight")
    named = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    plain = named and weight is not None and weight.dim() == 1
    return plain and list(inspect.signature(module.forward).parameters) == ["hidden_states"]


class _Candidate(NamedTuple):
    forward: Callable[..., Tensor]
    width: int | None  # of its input, or None for token ids
    dtype: torch.dtype


def _candidate(path: str, module: Any, device: torch.device, dtype: torch.dtype) -> _Candidate | None:
    """What a module looks like it could use. Every family in transformers has its own classes, so this is a guess."""
    from transformers.activations import NewGELUActivation, SiLUActivation
    from transformers.pytorch_utils import Conv1D

    kind, weight = type(module), module._parameters.get("weight")
    if kind is NewGELUActivation:
        return _Candidate(_gelu, 64, dtype)
    if device.type != "cpu":
        if kind is nn.Linear and path.endswith(("lora_A.default", "lora_B.default")) and module.bias is None:
            return _Candidate(_adapter, module.in_features, weight.dtype)
        if device.type == "cuda" and _is_rms_norm(module):
            return _Candidate(_fused_rms_norm, len(weight), weight.dtype)
        return _Candidate(_lora, module.in_features, dtype) if is_plain_lora(module) else None
    if (dtype if weight is None else weight.dtype) != torch.float32:
        return None
    if is_plain_lora(module) and type(module.base_layer) in (nn.Linear, Conv1D):
        return _Candidate(_cpu_lora, module.in_features, torch.float32)
    if kind is nn.Embedding:
        return _Candidate(_embedding, None, torch.float32)
    if kind in (nn.Linear, Conv1D):
        return _Candidate(_linear if kind is nn.Linear else _conv1d, weight.shape[kind is nn.Linear], torch.float32)
    if _is_rms_norm(module):
        return _Candidate(_rms_norm, len(weight), torch.float32)
    arguments = list(inspect.signature(module.forward).parameters)
    gated = set(module._modules) == {"gate_proj", "up_proj", "down_proj", "act_fn"}
    if arguments == ["x"] and gated and type(module.act_fn) in (SiLUActivation, nn.SiLU):
        return _Candidate(_gated_mlp, module.gate_proj.in_features, torch.float32)
    return None


def _signature(module: nn.Module, candidate: _Candidate) -> str:
    """Modules that agree in this compute the same function of their weights."""
    options = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)}
    weights = [(name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()]
    return f"{id(type(module))} {candidate} {options} {weights}"


def _check(module: nn.Module, candidate: _Candidate, device: torch.device, *, gradients: bool) -> None:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    # A norm's ones and a new adapter's zeros would hide a mistake, so those weights are drawn at random.
    weights = {
        name: (0.1 * normal(*p.shape).to(p.dtype) if p.dim() == 1 or "lora_" in name else p, p.requires_grad)
        for name, p in module.named_parameters()
        if p.is_floating_point()
    }
    if type(module) in (nn.Linear, nn.Embedding):  # a whole vocabulary's rows would take seconds, and show no more
        rows = max(_MOST_ROWS, (getattr(module, "padding_idx", None) or 0) + 1)
        weights = {name: (w[:rows], trains) for name, (w, trains) in weights.items()}
    scales = torch.tensor(_SCALES, device=device)[:, None]
    if candidate.width is None:
        table: Any = module
        x = torch.tensor([0, 0, len(weights["weight"][0]) - 1, table.padding_idx or 0] * 3, device=device)
    else:
        x = (normal(len(scales), candidate.width) * scales).to(candidate.dtype)
    with torch.no_grad():
        own = torch.func.functional_call(module, {name: w for name, (w, _) in weights.items()}, x)
    sizes = own.float().norm(dim=1, keepdim=True).clamp(min=1e-12)  # so that every row counts alike
    upstream = normal(*own.shape) / sizes

    def results(*, backward: bool, in_place: bool = False) -> dict[str, Tensor]:
        leaves = {name: w.detach().requires_grad_(trains) for name, (w, trains) in weights.items()}
        inputs = x.detach().requires_grad_(x.is_floating_point())
        with torch.set_grad_enabled(backward), accumulating_in_place(leaves.values() if in_place else ()):
            out = torch.func.functional_call(module, leaves, inputs)
            if out.requires_grad:
                out.backward(upstream.to(out.dtype))
        found = {name: leaf.grad for name, leaf in leaves.items()} | {"input": inputs.grad}
        return {"values": out.detach() / sizes} | {name: grad for name, grad in found.items() if grad is not None}

    tolerance = 1e-4 if candidate.dtype == torch.float32 else 0.03
    expected = results(backward=gradients)
    with mock.patch.object(module, "forward", MethodType(candidate.forward, module)):
        for backward, in_place in [(False, False), (True, False), (True, True)][: 3 if gradients else 1]:
            ours = results(backward=backward, in_place=in_place)
            for name in expected if backward else ["values"]:
                if name not in ours or not selfcheck.is_close(ours.pop(name), expected[name], tolerance):
                    raise Unsupported(f"gets other {'values' if name == 'values' else 'gradients'} from the faster one")


def use_fast_layers(
    model: Any, name: str, *, gradients: bool, verdicts: dict[str, bool] | None = None
) -> list[nn.Module]:
    """Returns the modules that got a faster `forward`. `verdicts` keeps what was proved, for a later call."""
    verdicts, changed = {} if verdicts is None else verdicts, []
    device, dtype = model.device, model.get_input_embeddings().weight.dtype
    for path, module in reversed(list(model.named_modules())):  # each is proved with its children as they will be
        if "forward" in vars(module) or (candidate := _candidate(path, module, device, dtype)) is None:
            continue
        if (signature := _signature(module, candidate)) not in verdicts:
            with torch.autocast(device.type, enabled=False):
                reason = selfcheck.failure_of(partial(_check, module, candidate, device, gradients=gradients))
            selfcheck.report_fallback(name, reason, f"its own {type(module).__name__}")
            verdicts[signature] = reason is None
        if verdicts[signature]:
            module.forward = MethodType(candidate.forward, module)  # a bound method follows its module into a copy
            changed.append(module)
    return changed
