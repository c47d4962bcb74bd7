"""LongRoPE, as in Phi: a sequence that is longer than the original context has other frequencies at every position.

transformers decides that for a whole pass, by its longest sequence. Here each token says which kind its sequence is:
one of a long sequence has the position `-1 - p` in place of `p`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _rotary_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]


def original_context(model: Any) -> int | None:
    """Return the most tokens that a short sequence has, or None if the model has no such thing."""
    return next(
        (each.config.rope_parameters["original_max_position_embeddings"] for each in _rotary_layers(model)), None
    )


def marked(positions: Any) -> Any:
    """Return the positions of a long sequence as the model is to be given them, and the other way round."""
    return -1 - positions


def _by_sequence(layer: Any, args: tuple, kwargs: dict[str, Any], short: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The layer has given the short sequences' angles, since it saw no position beyond theirs."""
    x, positions = [*args, *kwargs.values()][:2]
    beyond = torch.full_like(positions[:, :1], layer.config.rope_parameters["original_max_position_embeddings"])
    long = layer.forward(x, torch.cat([marked(positions), beyond], 1))
    return tuple(torch.where(positions[..., None] < 0, a[:, :-1], b) for a, b in zip(long, short, strict=True))


@contextlib.contextmanager
def reading_marks(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in _rotary_layers(model):
            hooks.enter_context(layer.register_forward_hook(_by_sequence, with_kwargs=True))
        yield
