"""Products in which each group of rows has a matrix of its own, as the experts of a mixture need.

The rows are sorted by group, and `ends` [G] says where each group's rows end. With `fused`, Triton
kernels read that on the device. Otherwise it is read on the host, and there is a product for each
group. These are custom operators, so that compiled layers can hold them whole.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_recordings: list[list[Tensor]] = []


class Matrices(NamedTuple):
    """One [out, in] matrix for each group, which may be held in four bits."""

    values: Tensor  # [G, out, in], or bytes [G, out, in / 2] where `in` is padded to whole blocks
    inputs: int  # `in`, without padding
    scales: Tensor | None = None  # [G, out, blocks]. As bytes, they are float32's exponents
    table: Tensor | None = None  # [256, 2]: the two numbers that each byte stands for

    def of(self, group: int, dtype: torch.dtype) -> Tensor:
        """Return one group's matrix."""
        values = self.values[group]
        if self.scales is None or self.table is None:
            return values.to(dtype)
        scales = self.scales[group]
        if scales.dtype == torch.uint8:
            scales = (scales.float() - 127).exp2()
        numbers = torch.nn.functional.embedding(values.int(), self.table.float())
        blocks = numbers.view(*scales.shape, -1).mul_(scales[..., None])
        return blocks.flatten(1)[:, : self.inputs].to(dtype)


def grouped_linear(x: Tensor, matrices: Matrices, ends: Tensor, *, fused: bool) -> Tensor:
    """Return [S, out]: each row of `x` [S, in] times its group's matrix, in the type of `x`."""
    return _product(x, ends, *matrices, False, fused)


def _slices(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each group that has rows, with those rows."""
    start = 0
    for group, end in enumerate(ends.tolist()):
        if end > start:
            yield group, slice(start, end)
        start = end


@torch.library.custom_op("minirl::grouped_product", mutates_args=())
def _product(
    x: Tensor,
    ends: Tensor,
    values: Tensor,
    inputs: int,
    scales: Tensor | None,
    table: Tensor | None,
    backward: bool,
    fused: bool,
) -> Tensor:
    """Map rows from `in` to `out`, or `backward` from `out` to `in`. Only one matrix is ever unpacked."""
    matrices = Matrices(values, inputs, scales, table)
    out = _empty_product(x, ends, *matrices, backward, fused)
    if fused and x.is_cuda:
        from minirl.ops.cuda import grouped_products

        grouped_products.multiply(out, x, ends, *matrices, backward=backward)
        return out
    for group, rows in _slices(ends):
        matrix = matrices.of(group, x.dtype)
        torch.mm(x[rows], matrix if backward else matrix.T, out=out[rows])
    return out


def _empty_product(
    x: Tensor, ends: Tensor, values: Tensor, inputs: int, scales: Any, table: Any, backward: bool, fused: bool
) -> Tensor:
    return x.new_empty(x.shape[0], inputs if backward else values.shape[1])


@torch.library.custom_op("minirl::grouped_gradient", mutates_args=())
def _gradient(grad: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype, fused: bool) -> Tensor:
    """Return [G, out, in]: the matrices' gradient."""
    out = _empty_gradient(grad, x, ends, dtype, fused)
    if fused and x.is_cuda:
        from minirl.ops.cuda import grouped_products

        grouped_products.add_up(out, grad, x, ends)
        return out
    out.zero_()
    for group, rows in _slices(ends):
        out[group] = grad[rows].T @ x[rows]
    return out


def _empty_gradient(grad: Tensor, x: Tensor, ends: Tensor, dtype: torch.dtype, fused: bool) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1], dtype=dtype)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, ends, values, ctx.inputs, scales, table, _, ctx.fused = inputs
    ctx.save_for_backward(x if values.requires_grad else None, ends, values, scales, table)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, ends, values, scales, table = ctx.saved_tensors
    grad_x = None
    grad_values = None
    if ctx.needs_input_grad[0]:
        grad_x = _product(grad, ends, values, ctx.inputs, scales, table, True, ctx.fused)
    if x is not None:
        grad_values = _gradient(grad, x, ends, values.dtype, ctx.fused)
    return grad_x, None, grad_values, None, None, None, None, None


_product.register_fake(_empty_product)
_product.register_autograd(_backward, setup_context=_save)
_gradient.register_fake(_empty_gradient)


@torch.library.custom_op("minirl::sort_into_groups", mutates_args=())
def sort_into_groups(choices: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Return the order that sorts the flattened `choices` [L, k], and the `ends` of the groups."""
    for recording in _recordings:
        recording.append(choices.clone())
    ordered, order = choices.flatten().sort(stable=True)
    return order, torch.searchsorted(ordered, torch.arange(groups, device=choices.device), right=True)


@sort_into_groups.register_fake
def _(choices: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    return choices.new_empty(choices.numel(), dtype=torch.long), choices.new_empty(groups, dtype=torch.long)


@contextlib.contextmanager
def recorded_choices() -> Iterator[list[Tensor]]:
    """Yield a list of the `choices` that are sorted meanwhile, which works from compiled code too."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
