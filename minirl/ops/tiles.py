"""A language model's head, worked through in tiles of tokens x vocabulary."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minirl.ops.cpu import add_product, grad_buffer, product


def operand_dtype(x: Tensor) -> torch.dtype:
    """What to give `wide_product` in place of `x`. Only CUDA can multiply half precision into float32."""
    device = x.device.type
    autocast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    if x.is_cuda and (dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)):
        return dtype
    return torch.promote_types(dtype, torch.float32)


def wide_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`product` of two matrices, whose result is never rounded to half precision. Call it outside autocast."""
    if x.element_size() >= 4:
        return product(x, weight, None if bias is None else bias.to(x.dtype))
    out = torch.mm(x, weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


@functools.cache
def compile_function(function: Callable[..., Any], *, fullgraph: bool = False) -> Callable[..., Any]:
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


# Logits held at once: on a CPU as many as stay in its cache, elsewhere enough to hide kernel launches.
_CPU_TILE, _DEVICE_TILE = 2**21, 2**25
_ALIGNMENT = 128  # a tile's sides, for tensor cores
LOWEST = torch.finfo(torch.float32).min

Tiles = tuple[list[slice], list[slice]]  # blocks of the tokens, and of the vocabulary
Transform = tuple[float, float | None, float]  # logit scale, soft cap, temperature


def tile_size(like: Tensor) -> int:
    return _CPU_TILE if like.is_cpu else _DEVICE_TILE


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def chunks(total: int, size: int) -> list[slice]:
    if size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {size}")
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def choose_tiles(hidden: Tensor, vocab: int, chunk_size: int | None, share: int = 1) -> Tiles:
    """Near square. Where several tensors of a tile's size are alive at once, each gets a `share` of the room."""
    if chunk_size is not None:
        return chunks(len(hidden), chunk_size), chunks(vocab, chunk_size)

    def aligned(size: int) -> int:
        return max(1, size if hidden.is_cpu else size // _ALIGNMENT * _ALIGNMENT or size)

    tile, (tokens, width) = tile_size(hidden) // share, hidden.shape
    rows = max(1, min(tokens, aligned(int(tile**0.5))))
    columns = aligned(tile // max(rows, width))
    # Rows of logits that are no multiple of 8 long miss the fast kernels, so such a remainder is kept small.
    body = vocab if hidden.is_cpu or vocab % 8 == 0 else aligned(vocab)
    return chunks(tokens, rows), chunks(body, columns) + [slice(body, vocab)] * (body < vocab)


def to_logits(raw: Tensor, scale: float, softcap: float | None, temperature: float) -> Tensor:
    """The logits that a head's output stands for. In place, except when compiled, where a copy costs nothing."""
    logits = raw.clone() if torch.compiler.is_compiling() else raw
    if softcap is not None:
        return logits.mul_(scale / softcap).tanh_().mul_(softcap / temperature)
    return logits if scale == temperature else logits.mul_(scale / temperature)


def cap_slope(logits: Tensor, transform: Transform) -> Tensor | None:
    """The derivative of the soft cap, if there is one."""
    _, softcap, temperature = transform
    return None if softcap is None else 1 - (logits * (temperature / softcap)).square()


def kernel(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    return compile_function(function) if compiled else function


class PatchedWeight(NamedTuple):
    """A frozen head in which `rows` [n, H] stand in for those at `ids`, which rise."""

    weight: Tensor
    ids: list[int]
    device_ids: Tensor
    rows: Tensor

    def within(self, vocab: slice) -> tuple[slice, Tensor]:
        """Those of the rows that lie in a block of the vocabulary, and their places in it."""
        some = slice(bisect_left(self.ids, vocab.start), bisect_left(self.ids, vocab.stop))
        return some, self.device_ids[some] - vocab.start


class TiledHead(NamedTuple):
    """A head and its input. The first four are what autograd is given."""

    hidden: Tensor  # [N, H]
    weight: Tensor
    bias: Tensor | None
    own_rows: Tensor | None  # those of `own`
    own: PatchedWeight | None

    @classmethod
    def of(cls, hidden: Tensor, weight: Tensor | PatchedWeight, bias: Tensor | None) -> "TiledHead":
        if isinstance(weight, PatchedWeight):
            return cls(hidden, weight.weight, bias, weight.rows, weight)
        return cls(hidden, weight, bias, None, None)

    def block(self, vocab: slice) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias of a block of the vocabulary."""
        weight = self.weight[vocab].to(self.hidden.dtype)
        if self.own is not None:
            some, places = self.own.within(vocab)
            weight = weight.index_copy(0, places, self.own.rows[some].to(weight.dtype)) if len(places) else weight
        return weight, None if self.bias is None else self.bias[vocab]

    def gradients(
        self,
        needed: Sequence[bool],
        leaf: Tensor,
        tiles: Tiles,
        in_block: Callable[[slice, Tensor, Tensor | None], Callable[[slice], Tensor]],
    ) -> tuple[Tensor | None, ...]:
        """Those of the first four members. Each block of the weight's is written once.

        `in_block(vocab, weight, bias)(rows)` is the gradient of a tile of the head's output. `leaf` is the weight as
        the forward pass got it: under checkpointing, what was saved comes back as another tensor.
        """
        hidden, dtype = self.hidden, wide(self.hidden.dtype)
        total = grad_buffer(leaf) if needed[1] else None
        grad_hidden = torch.zeros_like(hidden, dtype=dtype) if needed[0] else None
        grad_weight = torch.empty_like(self.weight) if needed[1] and total is None else None
        grad_bias = torch.zeros_like(self.bias) if needed[2] and self.bias is not None else None
        grad_rows = hidden.new_zeros(self.own.rows.shape, dtype=dtype) if needed[3] and self.own else None
        if grad_weight is not None and tiles[1][-1].stop < len(grad_weight):
            grad_weight[tiles[1][-1].stop :] = 0
        for vocab in tiles[1]:
            w, b = self.block(vocab)
            tile_gradient, sum_w, sum_b = in_block(vocab, w, b), None, hidden.new_zeros((), dtype=dtype)
            some, places = self.own.within(vocab) if self.own and needed[3] else (None, ())
            if needed[1]:
                sum_w = hidden.new_zeros(w.shape, dtype=dtype) if total is None else total[vocab]
            for rows in tiles[0]:
                grad = tile_gradient(rows)
                if grad_hidden is not None:
                    add_product(grad_hidden[rows], grad, w.T)
                if sum_w is not None:
                    add_product(sum_w, grad.T, hidden[rows].T)
                if grad_rows is not None and len(places):
                    add_product(grad_rows[some], grad[:, places].T, hidden[rows].T)
                if grad_bias is not None:
                    sum_b = sum_b + grad.sum(0, dtype=dtype)
            if grad_weight is not None and sum_w is not None:
                grad_weight[vocab] = sum_w
            if grad_bias is not None:
                grad_bias[vocab] = sum_b
        return grad_hidden, grad_weight, grad_bias, grad_rows
