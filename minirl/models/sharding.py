"""FSDP2 on the layers. The embedding and the heads stay whole, since the tiled head reads them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def shard(model: Any, layers: list[Any]) -> None:
    """Give each process a share of the weights of the model's `layers`."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.device.type, (torch.distributed.get_world_size(),))
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def local(tensor: Any) -> Tensor:
    """Return this process's share of the tensor, in the same memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def unsharded(state: Mapping[str, Any], *, keep: bool) -> dict[str, Any]:
    """Return `state` with its shards gathered on the host, or nothing without `keep`.

    Every process must take part in gathering, and only the one that saves need keep the result.
    """
    gathered = {}
    for name, value in state.items():
        if is_sharded(value):
            whole = value.detach().full_tensor()
            if keep:
                gathered[name] = whole.cpu()
        elif keep:
            gathered[name] = value
    return gathered


def shaped_like(value: Tensor, parameter: Any) -> Tensor:
    """Return this process's share of a whole `value` if `parameter` is sharded, and else all."""
    if not is_sharded(parameter) or value.shape != parameter.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
