"""A model's repeated layers, and how they run: compiled, checkpointed, offloaded or in tiles."""

import contextlib
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minirl.errors import InputError
from minirl.models import families
from minirl.ops import tiles
from minirl.patching import patched

# A layer as one graph, as several with uncompiled work between them, or not compiled.
Compiled = Literal["whole", "in parts"] | None

LONG_PASS = 16384  # tokens. `auto` makes no larger micro-batch, so a longer pass is one long row
_TILES = 4  # in the shortest pass that is long
_MLP_NAMES = "mlp", "feed_forward", "block_sparse_moe", "ffn"


class Activations(NamedTuple):
    """What the layers do to hold fewer activations. None of it changes a result beyond rounding."""

    checkpointed: bool = False  # each layer keeps only its input, and is computed again in backward
    offloaded: bool = False  # that input waits in the host's memory
    long_pass: int | None = None  # a pass of more tokens is checkpointed, and its MLPs work in tiles


def layers(model: Any, key: str) -> list[nn.Module]:
    """Return the repeated blocks that text passes through. `key` is to blame if there are none."""
    of_text = {id(module) for module in families.text_modules(model).values()}
    found = [layer for layer in all_layers(model) if id(layer) in of_text]
    if not found:
        raise InputError(f"{key}: {type(model).__name__} does not say which of its modules are its layers")
    return found


def all_layers(model: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    modules = list(model.modules())
    found: list[nn.Module] = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    if found:
        return found
    block_classes = set(model._no_split_modules or ())
    return [module for module in modules if type(module).__name__ in block_classes]


def wrap(model: Any, activations: Activations, compiled: Compiled) -> None:
    """Set every layer's `forward`. All share what is compiled, since weights are inputs to it."""
    checkpointed, offloaded, long_pass = activations
    scoring = tiles.compile_function(_forward) if compiled else _forward
    if compiled == "whole" and not (checkpointed and offloaded):
        # Seeing the checkpoint, the compiler recomputes only what the backward pass needs.
        whole = _checkpointed_forward if checkpointed else _forward
        training = tiles.compile_function(whole, fullgraph=True)
    else:
        # A graph break inside a compiled checkpoint would leave the whole layer uncompiled.
        training = with_checkpoint(scoring, offloaded=offloaded) if checkpointed else scoring

    tile_size = max((long_pass or 0) // _TILES, 1)
    long_scoring = partial(_forward_in_tiles, tile_size)
    long_training = with_checkpoint(long_scoring, offloaded=offloaded)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if long_pass is not None and args and args[0].shape[:-1].numel() > long_pass:
            chosen = long_training if torch.is_grad_enabled() else long_scoring
        else:
            chosen = training if torch.is_grad_enabled() else scoring
        return chosen(self, *args, **kwargs)

    of_text = layers(model, "model.compile" if compiled else "model.activation_checkpointing")
    for layer in all_layers(model):
        if layer in of_text:
            layer.forward = MethodType(forward, layer)
        elif (checkpointed or long_pass) and any(weight.requires_grad for weight in layer.parameters()):
            layer.forward = MethodType(_checkpointed_forward, layer)  # its shapes vary too much to compile


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a layer's own `forward`, past the wrapper that is set on the instance."""
    return type(self).forward(self, *args, **kwargs)


def with_checkpoint(forward: Callable[..., Any], *, offloaded: bool = False) -> Callable[..., Any]:
    """Return `forward` under activation checkpointing.

    transformers' own checkpointing acts only in `train()` mode, which would turn dropout on.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    def run_offloaded(*args: Any, **kwargs: Any) -> Any:
        # Pinned memory would copy faster, but torch rounds it up to a power of two and keeps it.
        with torch.autograd.graph.save_on_cpu():
            return run(*args, **kwargs)

    return run_offloaded if offloaded else run


_checkpointed_forward = with_checkpoint(_forward)  # one function, so that it is compiled once


def _forward_in_tiles(size: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Return the layer's output, for which its MLP takes `size` tokens at a time."""
    with contextlib.ExitStack() as stack:
        for name, child in layer.named_children():
            if name in _MLP_NAMES:
                stack.enter_context(patched(child, "forward", partial(_in_tiles, child.forward, size)))
        return _forward(layer, *args, **kwargs)


def _in_tiles(forward: Callable[..., Any], size: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return `forward(x)` by tiles of tokens, each of which is computed again in backward."""
    if args or kwargs:  # they may have an entry for each token
        return forward(x, *args, **kwargs)
    if torch.is_grad_enabled():
        forward = with_checkpoint(forward)
    tokens = x.reshape(*[1] * (x.dim() - 2), -1, x.shape[-1])
    outputs = [forward(tile) for tile in tokens.split(size, -2)]
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs, -2).view(x.shape)
    # Some mixtures also return their routing, for a loss that minirl does not use.
    hidden = torch.cat([output[0] for output in outputs], -2).view(x.shape)
    return hidden, *outputs[-1][1:]
