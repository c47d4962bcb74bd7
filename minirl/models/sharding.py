"""FSDP2 on the layers. Embeddings and heads stay whole on every process, since the tiled head reads them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def shard(model: Any, layers: list[Any]) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.device.type, (torch.distributed.get_world_size(),))
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def local(tensor: Any) -> Tensor:
    """This process's share, in place."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def unsharded(state: Mapping[str, Any], *, keep: bool) -> dict[str, Any]:
    """`state` with its shards gathered on the host. Every process takes part, and only one need `keep` the result."""
    gathered = ((name, x.detach().full_tensor() if is_sharded(x) else x, is_sharded(x)) for name, x in state.items())
    return {name: x.cpu() if moved else x for name, x, moved in gathered if keep}


def shaped_like(value: Tensor, parameter: Any) -> Tensor:
    """This process's share of a whole `value`, if `parameter` is sharded."""
    if not is_sharded(parameter) or value.shape != parameter.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


def assign(parameter: Tensor, value: Tensor) -> None:
    parameter.copy_(shaped_like(value, parameter))
