"""Copies of a model's weights that make a decode step cheaper, for as long as a rollout lasts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from minirl.models.fast_layers import is_plain_lora
from minirl.ops.cpu.products import prepacked

# Of the device's memory, for a copy. It does not rest on what is free, so that a resumed run rounds as before.
MOST_SHARE = 0.2
PREPACK_STEPS = 32  # in fewer decode steps, prepacking does not pay for itself


@contextlib.contextmanager
def merged_adapters(model: Any) -> Iterator[None]:
    """A decode step then does no more than without LoRA. Weights in 4 bits, and large models, keep their adapters."""
    layers = [m for m in model.modules() if is_plain_lora(m) and not m.disable_adapters]
    layers = [layer for layer in layers if type(layer.base_layer.weight) is nn.Parameter]
    if layers and not _may_copy([layer.base_layer.weight for layer in layers]):
        layers = []
    with contextlib.ExitStack() as undo:
        generator = torch.Generator(model.device).manual_seed(0) if layers else None
        for layer in layers:
            weight = layer.base_layer.weight
            undo.callback(setattr, weight, "data", weight.data)
            undo.callback(setattr, layer, "_disable_adapters", False)
            with torch.autocast(model.device.type, enabled=False):
                weight.data = _sum(weight.data, layer.get_delta_weight("default"), generator)
            layer._disable_adapters = True
        yield


def _sum(weight: Tensor, delta: Tensor, generator: torch.Generator | None) -> Tensor:
    """In half precision it is rounded up or down at random. To the nearest, a small adapter would vanish whole."""
    total = delta.float().add_(weight)
    if weight.element_size() >= 4:
        return total.to(weight.dtype)
    step = total.abs().log2_().floor_().exp2_().mul_(torch.finfo(weight.dtype).eps).clamp_(min=2**-100)
    noise = torch.rand(total.shape, generator=generator, device=total.device)
    whole = (total := total.div_(step)).floor()
    return whole.add_(total.sub_(whole) > noise).mul_(step).to(weight.dtype)


def prepacked_weights(model: Any, head: Tensor | None, steps: int) -> contextlib.AbstractContextManager:
    """For `steps` decode steps on a CPU. `head` is what stands in for the output layer's weight."""
    weights = [m.weight for m in model.base_model.modules() if type(m) is nn.Linear and "forward" in vars(m)]
    weights += [] if head is None else [head]
    return prepacked(weights if weights and steps >= PREPACK_STEPS and _may_copy(weights) else [])


def _may_copy(weights: list[Tensor]) -> bool:
    device = weights[0].device
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    return sum(weight.nbytes for weight in weights) <= MOST_SHARE * memory
