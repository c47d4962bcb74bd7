"""Making transformers load one weight at a time, and keep something smaller in its place.

It still renames, fuses and checks the weights itself, so every family loads as it otherwise would.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from minirl.models import sharding
from minirl.models.layers import layers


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

    with contextlib.ExitStack() as undo, on_one_thread():
        undo.callback(setattr, modeling_utils, "caching_allocator_warmup", modeling_utils.caching_allocator_warmup)
        modeling_utils.caching_allocator_warmup = lambda model, *_: prepare(model)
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
