"""A language model's head, worked through in tiles of tokens x vocabulary.

The logits of a whole batch can take more memory than the model does. `logprobs` and `divergence`
therefore compute one tile of them at a time, and keep only a few sums for each token. This file has
what the two share: how to cut the tiles, compute one, and gather the head's gradients from them.

A tile is *raw* as the matrix product gives it, and is *logits* after the `LogitTransform`.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl.ops.cpu import add_product, grad_buffer, product

_CPU_TILE = 2**21  # logits held at once: as many as stay in a CPU's cache
_DEVICE_TILE = 2**25  # and on a GPU, enough to hide the kernel launches
_ALIGNMENT = 128  # of a tile's sides, for tensor cores
LOWEST = torch.finfo(torch.float32).min  # stands in for a largest logit of -inf, which gives NaN


# Precision. Logits are never rounded to half precision.


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def operand_dtype(x: Tensor) -> torch.dtype:
    """Return the type to which `x` must be cast for `wide_product`.

    That is its own, or autocast's, where the device can multiply that into float32. Only CUDA can.
    """
    dtype = x.dtype
    if torch.is_autocast_enabled(x.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
    if not x.is_cuda:
        return at_least_float32(dtype)
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float32
    return dtype


def wide_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in float32 or wider. Call it on matrices, outside autocast."""
    if x.element_size() >= 4:
        return product(x, weight, None if bias is None else bias.to(x.dtype))
    out = torch.mm(x, weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


# Compiling.


@functools.cache
def compile_function(function: Callable[..., Any], *, fullgraph: bool = False) -> Callable[..., Any]:
    """Return `function` compiled for any shapes.

    The compiler's settings hold during each call, on whichever thread makes it, and are left alone
    for the rest of the process.
    """
    # This fusion applies only above a size, so the first large batch would compile again, into
    # code that no self-check has seen.
    options: dict[str, Any] = {"triton.mix_order_reduction": False}
    compiled = torch.compile(function, dynamic=True, fullgraph=fullgraph, options=options)
    dynamo: Any = torch._dynamo.config
    shapes: Any = torch.fx.experimental._config

    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            dynamo.patch(
                # The policy, the reference and the critic each compile with and without gradients.
                recompile_limit=max(dynamo.recompile_limit, 64),
                skip_fwd_side_effects_in_bwd_under_checkpoint=True,
                # Otherwise a norm's epsilon would be a CPU tensor, and need a C++ compiler.
                specialize_float=True,
            ),
            # Otherwise a length that happens to equal the hidden size would be tied to it.
            shapes.patch(use_duck_shape=False),
        ):
            return compiled(*args, **kwargs)

    return call


def compile_if(wanted: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    return compile_function(function) if wanted else function


# Cutting tiles.


class Tiles(NamedTuple):
    """Each block of the tokens makes a tile with each block of the vocabulary."""

    tokens: list[slice]
    vocab: list[slice]


def tile_size(like: Tensor) -> int:
    """Return how many logits to hold at once on the device of `like`."""
    return _CPU_TILE if like.is_cpu else _DEVICE_TILE


def chunks(total: int, size: int) -> list[slice]:
    """Return slices of at most `size` that cover `range(total)`."""
    if size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {size}")
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def choose_tiles(hidden: Tensor, vocab_size: int, chunk_size: int | None, alive: int = 1) -> Tiles:
    """Return tiles for `hidden` [N, H] with sides of `chunk_size`, or else nearly square ones.

    `alive` is the number of tiles that are held at once, and so must share the room.
    """
    tokens, width = hidden.shape
    if chunk_size is not None:
        return Tiles(chunks(tokens, chunk_size), chunks(vocab_size, chunk_size))

    def aligned(size: int) -> int:
        if hidden.is_cpu or size < _ALIGNMENT:
            return max(1, size)
        return size // _ALIGNMENT * _ALIGNMENT

    room = tile_size(hidden) // alive
    rows = max(1, min(tokens, aligned(int(room**0.5))))
    columns = aligned(room // max(rows, width))  # a block of the weight must fit in the room too

    # On a GPU, rows of logits whose length is no multiple of 8 miss the fast kernels. The end of
    # such a vocabulary gets a small block of its own.
    body = vocab_size if hidden.is_cpu or vocab_size % 8 == 0 else aligned(vocab_size)
    vocab_blocks = chunks(body, columns)
    if body < vocab_size:
        vocab_blocks.append(slice(body, vocab_size))
    return Tiles(chunks(tokens, rows), vocab_blocks)


# From a raw tile to logits.


class LogitTransform(NamedTuple):
    """What is done to the head's output, in this order."""

    scale: float
    softcap: float | None
    temperature: float


def to_logits(raw: Tensor, transform: LogitTransform) -> Tensor:
    """Return the logits of a raw tile, which may be overwritten."""
    scale, softcap, temperature = transform
    logits = raw.clone() if torch.compiler.is_compiling() else raw  # a fused copy costs nothing
    if softcap is not None:
        return logits.mul_(scale / softcap).tanh_().mul_(softcap / temperature)
    return logits if scale == temperature else logits.mul_(scale / temperature)


def softcap_slope(logits: Tensor, transform: LogitTransform) -> Tensor | None:
    """Return the derivative of the soft cap's tanh at `logits`, or None if there is no cap."""
    _, softcap, temperature = transform
    if softcap is None:
        return None
    return 1 - (logits * (temperature / softcap)).square()


# The head.


class PatchedWeight(NamedTuple):
    """A frozen head's weight in which a few rows, such as those of new tokens, are trained ones."""

    weight: Tensor  # [V, H]
    ids: list[int]  # the tokens whose rows are replaced, in rising order
    device_ids: Tensor  # the same, on the weight's device
    rows: Tensor  # [len(ids), H]

    def within(self, vocab: slice) -> tuple[slice, Tensor]:
        """Return which of `rows` lie in a block of the vocabulary, and their places in it."""
        inside = slice(bisect_left(self.ids, vocab.start), bisect_left(self.ids, vocab.stop))
        return inside, self.device_ids[inside] - vocab.start


# Given a block of the vocabulary with its weight and bias, it returns a function that takes a block
# of the tokens and returns the gradient of that raw tile. What a block's tiles share is made once.
TileGradients = Callable[[slice, Tensor, Tensor | None], Callable[[slice], Tensor]]


class TiledHead(NamedTuple):
    """A head and its input."""

    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None
    patch: PatchedWeight | None

    @classmethod
    def of(cls, hidden: Tensor, weight: Tensor | PatchedWeight, bias: Tensor | None) -> "TiledHead":
        """Return the head with `hidden` [..., H] flattened, and cast for `wide_product`."""
        tokens = hidden.shape[:-1].numel()
        hidden = hidden.to(operand_dtype(hidden)).reshape(tokens, hidden.shape[-1])
        if isinstance(weight, PatchedWeight):
            return cls(hidden, weight.weight, bias, weight)
        return cls(hidden, weight, bias, None)

    def autograd_inputs(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return the tensors that can have a gradient. Autograd does not look inside a tuple."""
        patch_rows = None if self.patch is None else self.patch.rows
        return self.hidden, self.weight, self.bias, patch_rows

    def block(self, vocab: slice) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias of a block of the vocabulary."""
        weight = self.weight[vocab].to(self.hidden.dtype)
        if self.patch is not None:
            inside, places = self.patch.within(vocab)
            if len(places):
                weight = weight.index_copy(0, places, self.patch.rows[inside].to(weight.dtype))
        return weight, None if self.bias is None else self.bias[vocab]

    def gradients(
        self, needed: Sequence[bool], leaf: Tensor, tiles: Tiles, tile_gradients: TileGradients
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of `autograd_inputs`, with None for those that are not `needed`.

        `leaf` is the weight as the forward pass got it. Under checkpointing, what was saved comes
        back as another tensor, which has no `grad` to add to.
        """
        needs_hidden, needs_weight, needs_bias, needs_patch = needed[:4]
        hidden = self.hidden
        dtype = at_least_float32(hidden.dtype)

        # The weight's gradient is added straight to `leaf.grad` where that is allowed.
        leaf_grad = grad_buffer(leaf) if needs_weight else None
        grad_hidden = torch.zeros_like(hidden, dtype=dtype) if needs_hidden else None
        grad_weight = None
        if needs_weight and leaf_grad is None:
            grad_weight = torch.empty_like(self.weight)
            covered = tiles.vocab[-1].stop  # a teacher's smaller vocabulary leaves rows out
            if covered < len(grad_weight):
                grad_weight[covered:] = 0
        grad_bias = torch.zeros_like(self.bias) if needs_bias and self.bias is not None else None
        patch = self.patch if needs_patch else None
        grad_patch = None if patch is None else hidden.new_zeros(patch.rows.shape, dtype=dtype)

        # The vocabulary is the outer loop, so each block of the weight's gradient is summed in
        # float32 and written once.
        for vocab in tiles.vocab:
            weight, bias = self.block(vocab)
            tile_gradient = tile_gradients(vocab, weight, bias)
            weight_sum = None  # frees the last block's before the next is made
            if leaf_grad is not None:
                weight_sum = leaf_grad[vocab]
            elif needs_weight:
                weight_sum = hidden.new_zeros(weight.shape, dtype=dtype)
            bias_sum = hidden.new_zeros((), dtype=dtype)
            if patch is not None:
                inside, places = patch.within(vocab)

            for tokens in tiles.tokens:
                grad = tile_gradient(tokens)
                if grad_hidden is not None:
                    add_product(grad_hidden[tokens], grad, weight.T)
                if weight_sum is not None:
                    add_product(weight_sum, grad.T, hidden[tokens].T)
                if grad_patch is not None and len(places):
                    add_product(grad_patch[inside], grad[:, places].T, hidden[tokens].T)
                if grad_bias is not None:
                    bias_sum = bias_sum + grad.sum(0, dtype=dtype)

            if grad_weight is not None and weight_sum is not None:
                grad_weight[vocab] = weight_sum
            if grad_bias is not None:
                grad_bias[vocab] = bias_sum
        return grad_hidden, grad_weight, grad_bias, grad_patch
