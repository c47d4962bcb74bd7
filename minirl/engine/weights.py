"""Copies of a model's weights that make a decode step cheaper, for as long as a rollout lasts."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from minirl import console
from minirl.models.fast_layers import is_plain_lora
from minirl.models.sharding import is_sharded
from minirl.ops.cpu import prepacked
from minirl.runtime import is_out_of_memory

# Of the device's memory, for a copy. It does not rest on what is free, so that a resumed run rounds as before.
MOST_SHARE = 0.2
PREPACK_STEPS = 32  # in fewer decode steps, prepacking does not pay for itself


@dataclass(eq=False)
class _Original:
    """A weight's own memory while the weight is replaced, with a copy if that memory is overwritten."""

    weight: Tensor
    home: Tensor
    copy: Tensor | None

    def restore(self) -> None:
        if self in _unrestored:
            if self.copy is not None:
                self.home.copy_(self.copy)
            self.weight.data = self.home
            _unrestored.remove(self)


_unrestored: list[_Original] = []


@contextlib.contextmanager
def replaced(weight: Tensor, value: Tensor, *, in_place: bool) -> Iterator[None]:
    """Give `weight` another value, which may be of a narrower type, for a while.

    With `in_place` the value lies in the weight's own memory, and the weight waits in a copy. A CUDA graph then finds
    the value at the same address in every rollout, although nothing is held for it in between.
    """
    home = weight.data
    original = _Original(weight, home, home.clone() if in_place and home.is_contiguous() else None)
    _unrestored.append(original)
    try:
        if original.copy is not None:
            value = home.view(-1).view(value.dtype)[: value.numel()].view(value.shape).copy_(value)
        weight.data = value
        yield
    finally:
        original.restore()


def finish_restoring() -> None:
    """Put back any weight that is still replaced, since a signal can abandon a step in the middle of doing that."""
    for original in _unrestored[::-1]:
        original.restore()


def merged_adapters(model: Any, *, in_place: bool) -> contextlib.AbstractContextManager:
    """A decode step then does no more than without LoRA. Weights in 4 bits, and tied ones, keep their adapters."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers = [m for m in model.modules() if is_plain_lora(m) and not m.disable_adapters]
    layers = [m for m in layers if type(m.base_layer.weight) is nn.Parameter and uses[m.base_layer.weight] == 1]
    weights = [m.base_layer.weight for m in layers]
    return _if_memory_allows(_merged(layers, model.device, in_place), weights, "merged adapters")


@contextlib.contextmanager
def _merged(layers: list[Any], device: torch.device, in_place: bool) -> Iterator[None]:
    generator = torch.Generator(device).manual_seed(0)
    with contextlib.ExitStack() as undo:
        for layer in layers:
            weight = layer.base_layer.weight
            undo.callback(setattr, layer, "_disable_adapters", False)
            with torch.autocast(device.type, enabled=False):
                total = _sum(weight.data, layer.get_delta_weight("default"), generator)
            undo.enter_context(replaced(weight, total, in_place=in_place))
            del total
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
    weights = [weight for weight in weights if not is_sharded(weight) and steps >= PREPACK_STEPS]
    return _if_memory_allows(prepacked(weights), weights, "prepacked weights")


@contextlib.contextmanager
def _if_memory_allows(copies: contextlib.AbstractContextManager, weights: list[Tensor], what: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            if weights and sum(weight.nbytes for weight in weights) <= MOST_SHARE * _memory_of(weights[0].device):
                stack.enter_context(copies)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            console.warn(f"out of memory: sampling without {what}, which is slower")
        yield


def _memory_of(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
