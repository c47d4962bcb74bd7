"""Faster `forward`s for modules whose function is known."""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from minirl.models.compiling import opaque_product
from minirl.ops.layers import embedding, rms_norm, swiglu
from minirl.ops.matmul import bound_onednn_cache, is_cpu_float32, linear


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.compiler.is_compiling():
        return linear(x, weight, bias)
    return opaque_product(x, weight, bias) if is_cpu_float32(x, weight) else nn.functional.linear(x, weight, bias)


def _linear(self: nn.Linear, x: Tensor) -> Tensor:
    return _multiply(x, self.weight, self.bias)


def _conv1d(self: Any, x: Tensor) -> Tensor:
    return _multiply(x, self.weight.T, self.bias)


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


def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    if _applies(x, x):
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
    return type(self).forward(self, x)


def _adapter(self: nn.Linear, x: Tensor) -> Tensor:
    return nn.functional.linear(x, self.weight.to(x.dtype))


def _lora(self: Any, x: Tensor) -> Tensor:
    """peft would cast `x` to float32 and back, and scale the wide output. Here only narrow tensors get such passes."""
    out = self.base_layer(x)
    if self.disable_adapters:
        return out
    return out + self.lora_B.default(self.lora_A.default(x.to(out.dtype)) * self.scaling["default"])


def _is_plain_lora(module: Any) -> bool:
    if type(module).__module__ not in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb"):
        return False
    linear = type(module).__name__ in ("Linear", "Linear4bit") and list(module.lora_A) == ["default"]
    return linear and not module.lora_variant and not module.merged and module.lora_B.default.bias is None


def _does_as(module: nn.Module, original: type[nn.Module]) -> bool:
    """Each family in transformers has its own copies of Llama's classes. The same bytecode is the same function."""
    ours, theirs = getattr(type(module).forward, "__code__", None), original.forward.__code__
    parts = "co_code", "co_names", "co_consts", "co_varnames"
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in parts)


def use_fast_kernels(model: Any) -> list[nn.Module]:
    """Give modules a faster `forward` for the same function. Returns those that got one."""
    from transformers.activations import NewGELUActivation, SiLUActivation
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
    from transformers.pytorch_utils import Conv1D

    on_cpu = model.device.type == "cpu"
    if on_cpu:
        bound_onednn_cache()  # torch itself uses it for bf16

    loras = [] if on_cpu else [module for module in model.modules() if _is_plain_lora(module)]
    for_lora = dict.fromkeys(loras, _lora) | {m: _adapter for o in loras for m in (o.lora_A.default, o.lora_B.default)}

    def faster(module: nn.Module) -> Callable[..., Tensor] | None:
        if type(module) is NewGELUActivation:
            return _gelu
        if not on_cpu:
            return for_lora.get(module)
        if _does_as(module, LlamaRMSNorm):
            return _rms_norm
        if _does_as(module, LlamaMLP) and type(module.act_fn) in (SiLUActivation, nn.SiLU):
            return _gated_mlp
        return {nn.Linear: _linear, Conv1D: _conv1d, nn.Embedding: _embedding}.get(type(module))

    changed = []
    for module in model.modules():
        if "forward" not in vars(module) and (forward := faster(module)):
            module.forward = MethodType(forward, module)  # a bound method follows its module into a copy
            changed.append(module)
    return changed


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)


@contextlib.contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """A caller's model without dropout and on the fast kernels, and afterwards as it was.

    The fields are set directly: `eval()` and `set_attn_implementation` can fetch kernels from the hub and install them.
    """
    modes = {module: module.training for module in model.modules()}
    owners = [module for module in modes if hasattr(module, "set_attn_implementation")]
    attentions = [(config, config._attn_implementation) for owner in owners for config in _configs(owner.config)]
    changed = use_fast_kernels(model)
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for config, attention in attentions:
            config._attn_implementation_internal = attention
        for module in changed:
            del module.forward
        for module, training in modes.items():
            module.training = training
