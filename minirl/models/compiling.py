"""torch.compile on a model's layers, set up so that a new length does not compile again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minirl.ops import matmul


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def layer_forward(compiled: bool) -> Callable[..., Any]:
    """A layer's own `forward`. All layers share what is compiled, since their weights are inputs to it."""
    return _compiled() if compiled else _forward


@functools.cache
def _compiled() -> Callable[..., Any]:
    from torch.fx.experimental import _config as shapes

    shapes.use_duck_shape = False  # or a length that happens to equal the hidden size would be tied to it
    dynamo: Any = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, 64)  # policy, reference and critic, with and without gradients
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    return torch.compile(_forward, dynamic=True)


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
