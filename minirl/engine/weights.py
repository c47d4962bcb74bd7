"""The policy's weights in the form that makes a decode step cheapest, while a rollout lasts.

A rollout reads the same weights hundreds of times, so it pays to merge adapters, cast to half
precision and prepack once. Everything is undone afterwards.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from minirl import console
from minirl.allocation import is_out_of_memory
from minirl.models import families, selfcheck
from minirl.models.fast_layers import is_plain_lora
from minirl.models.policy import Policy
from minirl.ops.cpu import prepacked

# The share of the device's memory that a copy may take. It does not rest on what is free, so that
# a resumed run rounds as before.
MOST_SHARE = 0.2
PREPACK_STEPS = 32  # in fewer decode steps, prepacking does not pay for itself

Casts = dict[str, torch.dtype]  # by a layer's name, the type that its weights are multiplied in


@torch.no_grad()
def find_casts(policy: Policy) -> Casts:
    """Return the linear layers whose float32 weights autocast would cast in each pass on CUDA."""
    if policy.model.device.type != "cuda":
        return {}
    from transformers.pytorch_utils import Conv1D

    casts = {}

    def note(name: str, module: Any, args: Any, output: Tensor) -> None:
        if module.weight.dtype == torch.float32 and output.element_size() == 2:
            casts[name] = output.dtype

    with ExitStack() as stack:
        if policy.compiled:  # or the layers would be compiled again, with the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in policy.model.named_modules():
            if type(module) in (nn.Linear, Conv1D):
                stack.enter_context(module.register_forward_hook(partial(note, name)))
        policy.hidden(policy.layout(selfcheck.probe(policy.model)).inputs)
    return casts


class SamplingWeights:
    """Prepares one policy's weights for each rollout."""

    def __init__(self, policy: Policy, casts: Casts) -> None:
        self.policy = policy
        self.casts = casts
        self.kept_head: Tensor | None = None  # a copy that CUDA graphs read in every rollout

    @contextlib.contextmanager
    def prepared(self, *, compiled: bool, steps: int = 0, in_place: bool = False) -> Iterator[None]:
        """Prepare each weight once for all `steps` decode steps, and turn gradients off.

        Autocast's own cache would not do, since it does not reach compiled code. With `in_place`,
        each weight is at the address that it had the last time, as CUDA graphs that outlast a
        rollout need.
        """
        policy = self.policy
        model = policy.model
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(_merged_adapters(model, in_place))
            stack.enter_context(policy.autocast())
            if model.device.type == "cuda":
                # A graph would go on reading autocast's copies after they are freed.
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
            if policy.compiled and not compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))

            stack.callback(setattr, policy, "prepared_head", policy.prepared_head)
            if policy.logit_transform is not None:
                policy.prepared_head = self._cast_head(in_place)
            for name, dtype in self.casts.items():
                for weight in model.get_submodule(name).parameters():
                    stack.enter_context(replaced(weight, weight.data.to(dtype), in_place=in_place))
            if steps >= PREPACK_STEPS:
                stack.enter_context(_prepacked_weights(model, policy.prepared_head))
            yield

    def _cast_head(self, in_place: bool) -> Tensor:
        """Return the head's weight in the precision that it is multiplied in.

        The embedding may share the weight's memory, so a copy that must keep its address needs
        memory of its own.
        """
        weight = self.policy.model.get_output_embeddings().weight.detach()
        dtype = self.policy.head_dtype()
        if not in_place or dtype == weight.dtype:
            return weight.to(dtype)
        if self.kept_head is None:
            self.kept_head = torch.empty_like(weight, dtype=dtype)
        return self.kept_head.copy_(weight)

    def addresses(self) -> list[object]:
        """Return what a CUDA graph rests on: the weights' addresses, and which are merged."""
        policy = self.policy
        tensors = [*policy.model.parameters(), *policy.model.buffers()]
        if policy.prepared_head is not None:
            tensors.append(policy.prepared_head)
        if policy.value_head is not None:
            tensors += policy.value_head.linear.parameters()
        places = [(tensor.data_ptr(), tensor.dtype) for tensor in tensors]
        merged = [layer.disable_adapters for layer in _lora_layers(policy.model)]
        return [*places, *merged]


@dataclass(eq=False)
class _Original:
    """A weight's own memory while the weight is replaced."""

    weight: Tensor
    memory: Tensor
    backup: Tensor | None  # of that memory, if it is overwritten

    def restore(self) -> None:
        if self not in _unrestored:
            return
        if self.backup is not None:
            self.memory.copy_(self.backup)
        self.weight.data = self.memory
        _unrestored.remove(self)


_unrestored: list[_Original] = []


@contextlib.contextmanager
def replaced(weight: Tensor, value: Tensor, *, in_place: bool) -> Iterator[None]:
    """Give `weight` another value, which may be of a narrower type, for a while.

    With `in_place` the value lies in the weight's own memory, and the weight waits in a copy. A
    CUDA graph then finds the value at the same address in every rollout, although nothing is held
    for it in between.
    """
    memory = weight.data
    overwrites = in_place and memory.is_contiguous()
    original = _Original(weight, memory, memory.clone() if overwrites else None)
    _unrestored.append(original)
    try:
        if overwrites:
            front = memory.view(-1).view(value.dtype)[: value.numel()]
            value = front.view(value.shape).copy_(value)
        weight.data = value
        yield
    finally:
        original.restore()


def finish_restoring() -> None:
    """Put back any weight that is still replaced, since a signal can cut that work short."""
    for original in _unrestored[::-1]:
        original.restore()


def _lora_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if is_plain_lora(module)]


def _merged_adapters(model: Any, in_place: bool) -> AbstractContextManager:
    """Return a context in which LoRA is merged. Tied and 4-bit weights keep their adapters."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers = []
    for layer in _lora_layers(model):
        weight = layer.base_layer.weight
        if not layer.disable_adapters and type(weight) is nn.Parameter and uses[weight] == 1:
            layers.append(layer)
    weights = [layer.base_layer.weight for layer in layers]
    return _if_memory_allows(_merged(layers, model.device, in_place), weights, "merged adapters")


@contextlib.contextmanager
def _merged(layers: list[Any], device: torch.device, in_place: bool) -> Iterator[None]:
    generator = torch.Generator(device).manual_seed(0)
    with ExitStack() as undo:
        for layer in layers:
            weight = layer.base_layer.weight
            undo.callback(setattr, layer, "_disable_adapters", False)
            with torch.autocast(device.type, enabled=False):
                total = add_unbiased(weight.data, layer.get_delta_weight("default"), generator)
            undo.enter_context(replaced(weight, total, in_place=in_place))
            del total
            layer._disable_adapters = True
        yield


def add_unbiased(weight: Tensor, delta: Tensor, generator: torch.Generator) -> Tensor:
    """Return `weight + delta` in the weight's type, with stochastic rounding in half precision.

    Rounded to the nearest, a small adapter would vanish whole.
    """
    total = delta.float().add_(weight)
    if weight.element_size() >= 4:
        return total.to(weight.dtype)
    # The distance between neighbouring numbers of the weight's type, around each sum.
    spacing = total.abs().log2_().floor_().exp2_()
    spacing.mul_(torch.finfo(weight.dtype).eps).clamp_(min=2**-100)
    noise = torch.rand(total.shape, generator=generator, device=total.device)
    whole = total.div_(spacing).floor()
    fraction = total.sub_(whole)
    return whole.add_(fraction > noise).mul_(spacing).to(weight.dtype)


def _prepacked_weights(model: Any, head: Tensor | None) -> AbstractContextManager:
    """Return a context in which the fast linear layers and `head` are prepacked for a CPU."""
    weights: list[Tensor] = []
    # An image's encoding is kept, so it must be the same whether sampling or training asked first.
    for module in families.text_modules(model.base_model).values():
        if type(module) is nn.Linear and "forward" in vars(module):
            weights.append(module.weight)
    if head is not None:
        weights.append(head)
    return _if_memory_allows(prepacked(weights), weights, "prepacked weights")


@contextlib.contextmanager
def _if_memory_allows(copies: AbstractContextManager, weights: list[Tensor], what: str) -> Iterator[None]:
    """Enter `copies`, which holds as much memory as `weights` do, if there is room for it."""
    size = sum(weight.nbytes for weight in weights)
    with ExitStack() as stack:
        try:
            if weights and size <= MOST_SHARE * _total_memory(weights[0].device):
                stack.enter_context(copies)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            console.warn(f"out of memory: sampling without {what}, which is slower")
        yield


def _total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return psutil.virtual_memory().total
