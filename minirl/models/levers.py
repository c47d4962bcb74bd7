"""Changes to a model that trade memory and speed, and leave its results as they are."""

from types import MethodType
from typing import Any

from torch import nn

from minirl.errors import InputError
from minirl.models.compiling import Compiled, layer_forward


def layers(model: Any, key: str) -> list[nn.Module]:
    """The model's repeated blocks."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    names = set(model._no_split_modules or ())
    found = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    found = found or [m for m in model.modules() if type(m).__name__ in names]
    if not found:
        raise InputError(f"{key}: {type(model).__name__} does not say which of its modules are its layers")
    return found


def wrap_layers(model: Any, *, checkpointed: bool, compiled: Compiled) -> None:
    """transformers' own checkpointing acts only in `train()` mode, which would turn dropout on."""
    forward = layer_forward(compiled, checkpointed=checkpointed)
    for layer in layers(model, "model.activation_checkpointing" if checkpointed else "model.compile"):
        layer.forward = MethodType(forward, layer)
