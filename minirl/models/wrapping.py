"""Activation checkpointing and torch.compile around a model's layers."""

from collections.abc import Callable
from types import MethodType
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from minirl.core.errors import InputError
from minirl.ops import fusion

# A layer as one graph, as several with uncompiled work between them, or not compiled.
Compiled = Literal["whole", "in parts"] | None


def layers(model: Any, key: str) -> list[nn.Module]:
    """The model's repeated blocks. `key` is the setting to blame if it names none."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    names = set(model._no_split_modules or ())
    found = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    found = found or [m for m in model.modules() if type(m).__name__ in names]
    if not found:
        raise InputError(f"{key}: {type(model).__name__} does not say which of its modules are its layers")
    return found


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, self, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return run


_CHECKPOINTED = _checkpointed(_forward)


def wrap_layers(model: Any, *, checkpointed: bool, compiled: Compiled) -> None:
    """All layers share what is compiled, since their weights are inputs to it.

    transformers' own checkpointing acts only in `train()` mode, which would turn dropout on.
    """
    scoring = fusion.compiled(_forward) if compiled else _forward
    if compiled == "whole":  # seeing the checkpoint, the compiler recomputes only what backward needs
        training = fusion.compiled(_CHECKPOINTED if checkpointed else _forward, fullgraph=True)
    else:  # a graph break inside a checkpoint would leave the whole layer uncompiled
        training = _checkpointed(scoring) if checkpointed else scoring

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (training if torch.is_grad_enabled() else scoring)(self, *args, **kwargs)

    for layer in layers(model, "model.activation_checkpointing" if checkpointed else "model.compile"):
        layer.forward = MethodType(forward, layer)
