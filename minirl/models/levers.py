"""Changes to a model that trade memory and speed, and leave its results as they are."""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minirl.errors import InputError
from minirl.models.compiling import layer_forward, opaque_product
from minirl.ops.matmul import linear, prefers_onednn


def layers(model: Any, key: str) -> list[nn.Module]:
    """The model's repeated blocks."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    names = set(model._no_split_modules or ())
    found = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    found = found or [m for m in model.modules() if type(m).__name__ in names]
    if not found:
        raise InputError(f"{key}: {type(model).__name__} does not say which of its modules are its layers")
    return found


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.compiler.is_compiling():
        return linear(x, weight, bias)
    full = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return opaque_product(x, weight, bias) if full else nn.functional.linear(x, weight, bias)


def _linear(self: nn.Linear, x: Tensor) -> Tensor:
    return _multiply(x, self.weight, self.bias)


def _conv1d(self: Any, x: Tensor) -> Tensor:
    return _multiply(x, self.weight.T, self.bias)


def _gelu(self: nn.Module, x: Tensor) -> Tensor:
    return nn.functional.gelu(x, approximate="tanh")


def use_fast_kernels(model: Any) -> list[nn.Module]:
    """Give modules a faster `forward` for the same function. Returns those that got one."""
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    faster: dict[type, Callable] = {NewGELUActivation: _gelu}  # one operation in place of eight
    if model.device.type == "cpu" and prefers_onednn():
        faster |= {nn.Linear: _linear, Conv1D: _conv1d}
    changed = [m for m in model.modules() if type(m) in faster and "forward" not in vars(m)]
    for module in changed:
        module.forward = MethodType(faster[type(module)], module)  # a bound method follows its module into a copy
    return changed


@contextlib.contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """A caller's model in `eval()` mode and on the fast kernels, and afterwards as it was."""
    modes = {module: module.training for module in model.modules()}
    attention, changed = model.config._attn_implementation, use_fast_kernels(model.eval())
    try:
        yield
    finally:
        model.set_attn_implementation(attention)
        for module in changed:
            del module.forward
        for module, training in modes.items():
            module.training = training


def wrap_layers(model: Any, *, checkpointed: bool, compiled: bool) -> None:
    """transformers' own checkpointing acts only in `train()` mode, which would turn dropout on."""
    if not checkpointed and not compiled:
        return
    run = layer_forward(compiled)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if checkpointed and torch.is_grad_enabled():
            return checkpoint(run, self, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return run(self, *args, **kwargs)

    for layer in layers(model, "model.compile" if compiled else "model.activation_checkpointing"):
        layer.forward = MethodType(forward, layer)
