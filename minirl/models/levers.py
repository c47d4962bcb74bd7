"""Changes to a model that trade memory and speed, and leave its results as they are."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from minirl.errors import InputError
from minirl.models.compiling import layer_forward


def layers(model: Any, key: str) -> list[nn.Module]:
    """The model's repeated blocks."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    names = set(model._no_split_modules or ())
    found = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    found = found or [m for m in model.modules() if type(m).__name__ in names]
    if not found:
        raise InputError(f"{key}: {type(model).__name__} does not say which of its modules are its layers")
    return found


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
