"""torch.compile on a model's layers, set up so that a new length does not compile again."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minirl.ops import matmul

# A layer as one graph, as several with uncompiled work between them, or not compiled.
Compiled = Literal["whole", "in parts"] | None


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def _checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, self, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return run


def layer_forward(compiled: Compiled, *, checkpointed: bool) -> Callable[..., Any]:
    """A layer's own `forward`. All layers share what is compiled, since their weights are inputs to it."""
    scoring = _compile(_forward, whole=False) if compiled else _forward
    if compiled == "whole":  # seeing the checkpoint, the compiler recomputes only what backward needs
        training = _compile(_CHECKPOINTED if checkpointed else _forward, whole=True)
    else:  # a graph break inside a checkpoint would leave the whole layer uncompiled
        training = _checkpointed(scoring) if checkpointed else scoring

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (training if torch.is_grad_enabled() else scoring)(self, *args, **kwargs)

    return forward


_CHECKPOINTED = _checkpointed(_forward)


@functools.cache
def _compile(function: Callable[..., Any], *, whole: bool) -> Callable[..., Any]:
    from torch.fx.experimental import _config as shapes

    shapes.use_duck_shape = False  # or a length that happens to equal the hidden size would be tied to it
    dynamo: Any = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, 64)  # policy, reference and critic, with and without gradients
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # That fusion applies only above a size, so the first large batch would compile again, into unchecked code.
    return torch.compile(function, dynamic=True, fullgraph=whole, options={"triton.mix_order_reduction": False})


@torch.library.custom_op("minirl::product", mutates_args=())
def opaque_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The compiler would swap our matrix product for torch's default one. It cannot see into this."""
    return matmul.product(x, weight, bias).detach()


@opaque_product.register_fake
def _shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


opaque_product.register_autograd(
    lambda ctx, grad: matmul.linear_gradients(ctx, grad, opaque_product),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
)
