"""Launches of minirl's Triton kernels on the stand-in, and the bytes that each moves.

Triton's interpreter takes milliseconds for each program. So unless the card `interprets`, the kernels of a decode step
are stood in for by plain formulas. test_kernel_traffic.py holds the counts against the interpreter's.
"""

import ctypes
import functools
from itertools import pairwise
from types import SimpleNamespace

import torch

from minirl.engine.sampling import SamplingParams, sample_tokens
from minirl.ops.grouped import Matrices
from tests.stand_in import interpreter
from tests.stand_in.card import allocation_at, card
from tests.stand_in.costs import Cost
from tests.stand_in.graphs import FreedMemory
from tests.stand_in.launching import each, launch, on_host, tensors


def _at(address, dtype):
    """The memory that a kernel would find at an address, to the end of its tensor."""
    start, size = allocation_at(address)
    if not size:
        raise FreedMemory("a Triton kernel is given the address of memory that has been freed")
    return torch.frombuffer((ctypes.c_char * (start + size - address)).from_address(address), dtype=dtype)


def _pool(a):
    places = zip(a.addresses.tolist(), (a.K_DIM, a.V_DIM), strict=False)
    return [_at(address, a.q.dtype).view(-1, a.KEY_HEADS, a.BLOCK_SIZE, dim) for address, dim in places]


def _capped(a, products):
    return products * a.scale if a.SOFTCAP is None else (products * a.scale / a.SOFTCAP).tanh() * a.SOFTCAP


def _spans(a):
    """For each span: its rows, which of their parts it gives, its first block's place, its start, and what is read."""
    spans, readers, positions = a.spans.tolist(), a.readers.tolist(), a.positions[0].tolist()
    for place, start, stop, first, count, part in spans[1 : 1 + spans[0][0]]:
        rows = readers[first : first + count]
        now = [positions[row] for row in rows]
        yield rows, part, place, start, range(max(start, min(now) - a.window + 1), min(stop, max(now)))


def _attend_to_spans(a):
    for rows, part, place, start, span in _spans(a):
        read = torch.tensor(span, dtype=torch.long)
        blocks = _at(int(a.addresses[2]), torch.int32)[place + (read - start) // a.BLOCK_SIZE]
        keys, values = (x[blocks, :, (read - start) % a.BLOCK_SIZE].float() for x in _pool(a))
        queries = a.q[rows].float().unflatten(1, (a.KEY_HEADS, a.GROUP))
        scores = _capped(a, torch.einsum("rhgd,khd->rhgk", queries, keys))
        scores = scores.masked_fill((read <= a.positions[0, rows, None] - a.window)[:, None, None], -1e30)
        parts = a.edges[rows] + part
        a.sums[parts] = scores.logsumexp(3).flatten(1).clamp(min=-1e30)
        a.outputs[parts] = torch.einsum("rhgk,khd->rhgd", scores.softmax(3), values).flatten(1, 2)


def _merge_parts(a):
    (rows,) = a.current[1].nonzero(as_tuple=True)
    for cache, new in zip(_pool(a), (a.k, a.v), strict=True) if len(rows) else ():
        cache[a.current[1, rows], :, a.current[2, rows]] = new[rows]
    keys, values = (x.float().repeat_interleave(a.GROUP, 1) for x in (a.k, a.v))
    newest = _capped(a, (a.q.float() * keys).sum(2))
    sinks = [] if a.sinks is None else [a.sinks.float()[None]]
    a.result.copy_(values)
    for row in rows.tolist():
        parts = slice(*a.edges[row : row + 2].tolist())
        outputs = torch.cat([values[row, None], a.outputs[parts]])
        weights = torch.cat([newest[row, None], a.sums[parts], *sinks]).softmax(0)[: len(outputs), :, None]
        a.result[row] = (weights * outputs).sum(0)


def _draw_tokens(a):
    temperature, top_k, top_p, windows = a.settings.tolist()
    noise = a.noise if windows else None
    params = SamplingParams(1, temperature, int(top_k) or None, top_p, return_entropy=True)
    a.results.copy_(torch.stack(sample_tokens(a.logits, a.uniforms, params, noise), 1))


def _groups(a):
    edges = [0, *a.ends.tolist()]
    return [(group, slice(*rows)) for group, rows in enumerate(pairwise(edges)) if rows[0] < rows[1]]


def _multiply_groups(a):
    matrices = Matrices(a.values, a.INS, a.scales, a.table)
    for group, rows in _groups(a):
        matrix = matrices.of(group, a.x.dtype).float()
        a.out[rows] = a.x[rows].float() @ (matrix if a.BACKWARD else matrix.T)


def _add_up_groups(a):
    a.out.zero_()
    for group, rows in _groups(a):
        a.out[group] = a.grad[rows].float().T @ a.x[rows].float()


def _products_traffic(a):
    """Each byte once, as if the cache held all that programs share."""
    matrix = sum(x[0].numel() * x.element_size() for x in tensors([a.values, a.scales]))
    return len(_groups(a)) * matrix + a.x.nbytes + a.out.nbytes


def _spans_traffic(a):
    token = a.KEY_HEADS * (a.K_DIM + a.V_DIM) * a.q.element_size()
    reader = a.q[0].nbytes + a.outputs[0].nbytes + a.sums[0].nbytes
    return sum(len(span) * token + len(rows) * reader for rows, *_, span in _spans(a))


def _merge_traffic(a):
    parts = int(a.edges[-1]) * (a.outputs[0].nbytes + a.sums[0].nbytes)
    return parts + a.q.nbytes + (a.GROUP + 1) * (a.k.nbytes + a.v.nbytes) + a.result.nbytes


def _draw_traffic(a):
    _, top_k, top_p, windows = a.settings.tolist()
    searches = (1 < top_k < a.VOCAB) + (top_k != 1 and top_p < 1)
    passes = 1 + 10 * searches + (2 if windows else (searches > 0 or top_k == 1) + min(1, a.TILE / a.VOCAB))
    return int(a.logits.nbytes * passes)


# By name: a plain formula or None, and the bytes moved.
KERNELS = {
    "attend_to_spans": (_attend_to_spans, _spans_traffic),
    "merge_parts": (_merge_parts, _merge_traffic),
    "draw_tokens": (_draw_tokens, _draw_traffic),
    "multiply_groups": (_multiply_groups, _products_traffic),
    "add_up_groups": (_add_up_groups, lambda a: a.grad.nbytes + a.x.nbytes + a.out.nbytes),
    "round_sum": (None, lambda a: sum(x.nbytes for x in tensors([a.x, a.addend, a.out]))),
    "step_adamw": (None, lambda a: a.grads.nbytes + 2 * (a.weights.nbytes + a.means.nbytes + a.squares.nbytes)),
}


@functools.cache
def _runner(kernel, grid):
    formula = KERNELS[kernel.__name__][0]

    def run(**arguments):
        if any(x.is_meta for x in tensors(arguments)) or (formula and card.shapes_only):
            return
        with torch.device("cpu"):
            if formula and not card.interprets:
                formula(SimpleNamespace(**arguments))
            else:
                interpreter.run(kernel, grid, arguments)

    return run


def _launch(kernel, *args, grid, warmup, **kwargs):
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    if not all(x.is_cuda for x in tensors(arguments)):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    if card.capability < (8, 0):
        raise AssertionError("minirl launches none of its kernels on a card older than Ampere")
    # What a launch moves rests on what its tensors hold, which differs from one replay of a graph to the next.
    traffic = functools.partial(KERNELS[kernel.__name__][1], SimpleNamespace(**each(on_host, arguments)))
    launch(kernel.__name__, _runner(kernel, grid), (), arguments, lambda new: Cost(1, traffic))


def install():
    interpreter.install()
    interpreter.interpreter.InterpretedFunction.run = _launch
