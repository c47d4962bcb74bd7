"""A model's layers, spread over the processes. The embedding and the heads stay whole.

A model goes through two states. From the moment that it is loaded, each weight of a layer is a
*placeholder*: it has the weight's shape and no memory, and carries this process's share. In that
state the model can be given adapters, copied and checked like any other, and it gathers one layer
at a time to run. Once a run has all its models, `with_fsdp` hands the shares to FSDP2.

Whatever gathers is done by all processes together. Each function here does nothing to a model or a
tensor that is not sharded.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from minirl.models.layers import layers, with_checkpoint

_KEY = "model.shard"
_LAYER = re.compile(r".*?\.\d+\.")  # the start of a weight's name, up to its layer's number


# Tensors


def is_sharded(tensor: object) -> bool:
    """Return whether this is one of torch's distributed tensors."""
    return hasattr(tensor, "full_tensor")


def local(tensor: Any) -> Tensor:
    """Return this process's share of the tensor, in the same memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def share_of(weight: Tensor) -> Any:
    """Return the distributed tensor that a placeholder carries, or else the weight itself."""
    return getattr(weight, "share", weight)


def _cut(value: Tensor, device: torch.device) -> Any:
    """Return a whole `value` as a distributed tensor. Only this process's rows of it are read."""
    from torch.distributed import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    group = torch.distributed.group.WORLD
    assert group is not None
    size = -(-len(value) // group.size())
    rows = value.detach()[group.rank() * size :][:size]
    own = rows.to(device, copy=True, memory_format=torch.contiguous_format)
    stride = torch.empty(value.shape, device="meta").stride()
    mesh = DeviceMesh.from_group(group, device.type)
    return DTensor.from_local(own, mesh, [Shard(0)], shape=value.shape, stride=stride)


def placed_like(value: Tensor, parameter: Tensor) -> Tensor:
    """Return a copy of a saved `value` on the parameter's device, and sharded if it is of its shape."""
    if is_sharded(parameter) and not is_sharded(value) and value.shape == parameter.shape:
        return _cut(value, parameter.device)
    return value.to(parameter.device, copy=True)


def whole_pieces(state: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield what is not sharded of `state`, and then its sharded tensors on the host, layer by layer."""
    yield {name: value for name, value in state.items() if not is_sharded(value)}
    for names in by_layer(name for name in state if is_sharded(state[name])):
        yield {name: state[name].detach().full_tensor().cpu() for name in names}


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Return the names of weights in a list for each layer. The first list has those outside the layers."""

    def layer(name: str) -> list[str]:
        return _LAYER.findall(name)[:1]

    return [list(group) for _, group in groupby(sorted(sorted(names), key=layer), layer)]


# Placeholders


def placeholder(share: Any, *, trains: bool) -> nn.Parameter:
    """Return a weight that carries `share`. Its own entries are NaN, so that no use goes unnoticed."""
    weight: Any = nn.Parameter(_nans(share), trains)
    weight.share = share
    return weight


def _nans(share: Tensor) -> Tensor:
    return torch.full((), torch.nan, dtype=share.dtype, device=share.device).expand(share.shape)


def as_placeholder(weight: Tensor) -> nn.Parameter:
    return placeholder(_cut(weight, weight.device), trains=weight.requires_grad)


def is_placeholder(weight: Tensor) -> bool:
    return hasattr(weight, "share")


def has_placeholders(module: nn.Module) -> bool:
    return any(map(is_placeholder, module.parameters()))


def _placeholders(module: nn.Module) -> list[Any]:
    return [weight for weight in module.parameters() if is_placeholder(weight)]


@torch.no_grad()
def _fill(weights: list[Any], dtype: torch.dtype | None = None) -> None:
    for weight in weights:
        weight.data = weight.share.detach().to(dtype=dtype).full_tensor()


def _empty(weights: list[Any]) -> None:
    for weight in weights:
        weight.data = _nans(weight.share)


_gathered: list[Any] = []  # the weights of the layer that ran last


def _gather_in_place_of_the_last(module: nn.Module) -> None:
    _empty(_gathered)
    _gathered[:] = _placeholders(module)
    _fill(_gathered)


@contextlib.contextmanager
def gathered(module: nn.Module, *, changes: bool = False) -> Iterator[None]:
    """Give a part of a layer its weights for a while. With `changes`, those are kept."""
    _gather_in_place_of_the_last(module)
    try:
        yield
        for weight in _gathered if changes else ():
            weight.share = _cut(weight, weight.device)
    finally:
        _gather_in_place_of_the_last(nn.Module())


def gather_to_run(model: Any) -> None:
    """Make each layer of a model with placeholders gather its weights when it is called."""
    for layer in layers(model, _KEY):
        layer_class: Any = type(layer)
        layer.__class__ = _gathering(layer_class)


@functools.cache
def _gathering(layer_class: Any) -> type:
    def run(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The weights stay until the next layer's come, since a backward pass still needs them.
        _gather_in_place_of_the_last(layer)
        return layer_class.__call__(layer, *args, **kwargs)

    def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # Neither autocast nor autograd may hold on to every layer's weights.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            return (with_checkpoint(run) if torch.is_grad_enabled() else run)(layer, *args, **kwargs)

    return type(layer_class.__name__, (layer_class,), {"__call__": call, "own_class": layer_class})


def _stop_gathering(model: Any) -> None:
    _gather_in_place_of_the_last(nn.Module())
    for module in model.modules():
        module.__class__ = getattr(module, "own_class", type(module))


@contextlib.contextmanager
def whole(model: Any, dtype: torch.dtype | None) -> Iterator[None]:
    """Give a model with placeholders all of its weights, so that it runs without the other processes."""
    weights = _placeholders(model)
    if not weights:
        yield
        return
    _stop_gathering(model)
    try:
        _fill(weights, dtype)
        yield
    finally:
        _empty(weights)
        gather_to_run(model)


# FSDP2


def with_fsdp(model: Any, dtype: torch.dtype | None) -> Any:
    """Return a copy of a model with placeholders, whose layers FSDP2 gathers in `dtype`.

    The two have their weights in common, so `whole(model)` always has those that the copy trains.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    _stop_gathering(model)
    replacements = {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]}
    own_layers = layers(model, _KEY)
    for layer in own_layers:
        for weight in layer.parameters():
            replacements[id(weight)] = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
    sharded = copy.deepcopy(model, replacements)

    precision = MixedPrecisionPolicy(dtype, torch.float32 if dtype else None, cast_forward_inputs=False)
    for own, layer in zip(own_layers, layers(sharded, _KEY), strict=True):
        weights: dict[str, Any] = dict(own.named_parameters())
        # Adapters were made whole.
        shares = {name: share_of(x) if is_placeholder(x) else _cut(x, x.device) for name, x in weights.items()}
        mesh = next(iter(shares.values())).device_mesh
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
        layer.load_state_dict({name: share.detach() for name, share in shares.items()}, strict=False, assign=True)
        for name, share in layer.named_parameters():
            weights[name].share = share
        _empty(list(weights.values()))
    gather_to_run(model)
    return sharded
