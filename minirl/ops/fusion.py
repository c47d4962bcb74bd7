"""torch.compile, set up so that a new length does not compile again."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def compiled(function: Callable[..., Any], *, fullgraph: bool = False) -> Callable[..., Any]:
    """The compiler's settings hold during each call, on whichever thread makes it, and not for the process."""
    # That fusion applies only above a size, so the first large batch would compile again, into unchecked code.
    fused = torch.compile(function, dynamic=True, fullgraph=fullgraph, options={"triton.mix_order_reduction": False})
    dynamo: Any = torch._dynamo.config
    shapes: Any = torch.fx.experimental._config

    def call(*args: Any, **kwargs: Any) -> Any:
        limit = max(dynamo.recompile_limit, 64)  # policy, reference and critic, with and without gradients
        with (
            dynamo.patch(recompile_limit=limit, skip_fwd_side_effects_in_bwd_under_checkpoint=True),
            dynamo.patch(specialize_float=True),  # or a norm's epsilon would be a CPU tensor, and need a C++ compiler
            shapes.patch(use_duck_shape=False),  # or a length that equals the hidden size would be tied to it
        ):
            return fused(*args, **kwargs)

    return call
