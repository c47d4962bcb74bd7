"""Making transformers load one weight at a time, and keep something smaller in its place.

It still renames, fuses and checks the weights itself, so every family loads as it otherwise would.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minirl.models import sharding
from minirl.models.layers import layers
from minirl.patching import patched

_LEAST_MAPPED = 2**20  # bytes


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """Make transformers read one weight after the other."""
    variable = "HF_DEACTIVATE_ASYNC_LOAD"
    with contextlib.ExitStack() as undo:
        if variable in os.environ:
            undo.callback(os.environ.__setitem__, variable, os.environ[variable])
        else:
            undo.callback(os.environ.pop, variable)
        os.environ[variable] = "1"
        yield


@contextlib.contextmanager
def before_reading(prepare: Callable[[Any], None]) -> Iterator[None]:
    """Have transformers call `prepare` with the empty model, and then read one weight at a time.

    That takes the place of the step in which it reserves memory for the whole model.
    """
    from transformers import modeling_utils

    with on_one_thread(), patched(modeling_utils, "caching_allocator_warmup", lambda model, *_: prepare(model)):
        yield


@contextlib.contextmanager
def shrunk_as_read(
    shrink: Callable[[Any, str, Tensor], nn.Parameter | None], prepare: Callable[[Any], None] = lambda model: None
) -> Iterator[None]:
    """Have transformers keep what `shrink` makes of each module's weight, where that is not None."""

    def hook(module: nn.Module, name: str, weight: Any) -> Any:
        smaller: Any = None
        if weight is not None and weight.is_floating_point() and not weight.is_meta:
            smaller = shrink(module, name, weight)
        if smaller is not None:
            smaller._is_hf_initialized = True  # or transformers would draw it anew
        return smaller

    with before_reading(prepare), nn.modules.module.register_module_parameter_registration_hook(hook):
        yield


def sharded_as_read() -> contextlib.AbstractContextManager:
    """Return a context in which transformers keeps only this process's share of the layers that it loads."""
    in_layers: set[nn.Module] = set()

    def find_layers(model: Any) -> None:
        in_layers.update(module for layer in layers(model, "model.shard") for module in layer.modules())

    def shrink(module: nn.Module, name: str, weight: Tensor) -> nn.Parameter | None:
        return sharding.as_placeholder(weight) if module in in_layers else None

    return shrunk_as_read(shrink, find_layers)


def mapped_as_read(folder: Path) -> contextlib.AbstractContextManager:
    """Return a context in which large weights are kept in unnamed files in `folder`.

    They are mapped, so the system holds in memory only as much of them as it has room for.
    """

    def shrink(module: nn.Module, name: str, weight: Tensor) -> nn.Parameter | None:
        is_only_a_shape = 0 in weight.stride()
        if weight.nbytes < _LEAST_MAPPED or is_only_a_shape or is_mapped(weight):
            return None
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            # A full disk is an error here. Writing through the mapping would crash instead.
            file.write(weight.detach().flatten().view(torch.uint8).numpy().data)
            file.flush()
            values = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype)
        return nn.Parameter(values.view(weight.shape), weight.requires_grad)

    return shrunk_as_read(shrink)


def is_mapped(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.untyped_storage().filename is not None
