"""Passes in float32 through a model that is held in half precision, without a whole float32 copy of it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Make each module compute in float32. Its weights are cast for as long as it runs, and again in backward."""
    sources: dict[int, Tensor] = {}  # the weights, by the addresses of their copies

    def widen(weights: dict[str, Any], module: Any, args: Any) -> None:
        for name, weight in weights.items():
            module._parameters[name] = weight.float()
            sources[module._parameters[name].data_ptr()] = weight

    def restore(weights: dict[str, Any], module: Any, args: Any, output: Any) -> None:
        for name, weight in weights.items():
            sources.pop(module._parameters[name].data_ptr(), None)
            module._parameters[name] = weight

    def pack(x: Tensor) -> Any:
        weight = sources.get(x.untyped_storage().data_ptr())
        return x.detach() if weight is None else (weight, x.shape, x.stride(), x.storage_offset())

    def unpack(saved: Any) -> Tensor:
        return saved[0].detach().float().as_strided(*saved[1:]) if isinstance(saved, tuple) else saved

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            own = module.named_parameters(recurse=False)
            if weights := {name: p for name, p in own if p.dtype in (torch.bfloat16, torch.float16)}:
                stack.enter_context(module.register_forward_pre_hook(partial(widen, weights)))
                stack.enter_context(module.register_forward_hook(partial(restore, weights), always_call=True))
            if hasattr(module, "compute_dtype"):  # what bitsandbytes unpacks its weights to
                stack.callback(setattr, module, "compute_dtype", module.compute_dtype)
                vars(module)["compute_dtype"] = torch.float32
        stack.enter_context(torch.autocast(next(model.parameters()).device.type, enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield
