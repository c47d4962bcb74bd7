"""Plain versions of the kernels that only CUDA has, with the conditions that theirs put on their arguments."""

from itertools import pairwise

import torch

from tests.stand_in.card import card
from tests.stand_in.operators import register

_HALF = torch.float16, torch.bfloat16
aten = torch.ops.aten


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _sequences(q, k, v, q_edges, k_edges, max_q, max_k, causal, scale, left, right):
    """For each sequence: where its queries and keys are, its queries, keys and values by head, and its scores."""
    _require(card.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    _require(q.dtype in _HALF and q.dtype == k.dtype == v.dtype, "FlashAttention only support fp16 and bf16 data type")
    _require(q_edges.dtype == k_edges.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "head_size must be a multiple of 8, and at most 256")
    _require(k.shape == v.shape and q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads")
    _require(q.stride(2) == k.stride(2) == v.stride(2) == 1, "Input tensor must have contiguous last dimension")
    _require(max_q >= q_edges.diff().max() and max_k >= k_edges.diff().max(), "a sequence is longer than the maximum")
    _require((q_edges[-1], k_edges[-1]) == (len(q), len(k)), "cu_seqlens must cover the tokens")
    left, right = -1 if left is None else left, 0 if causal else -1 if right is None else right
    for (a, b), (c, d) in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
        age = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)  # the last query is the last key
        seen = ((age <= left) | (left < 0)) & ((age >= -right) | (right < 0))
        keys, values = (x[c:d].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        heads = [x.float().transpose(0, 1) for x in (q[a:b], keys, values)]
        yield slice(a, b), slice(c, d), *heads, (heads[0] @ heads[1].mT * scale).masked_fill(~seen, -torch.inf)


def flash_forward(q, k, v, q_edges, k_edges, max_q, max_k, dropout, causal, debug, *, scale=None, **windows):
    left, right = windows.pop("window_size_left", None), windows.pop("window_size_right", None)
    _require(not dropout and all(x is None for x in windows.values()), f"the stand-in lacks {list(windows)}")
    out, sums, scale = torch.empty_like(q), torch.empty(q.shape[1], len(q)), scale or q.shape[2] ** -0.5
    for rows, *_, values, scores in _sequences(q, k, v, q_edges, k_edges, max_q, max_k, causal, scale, left, right):
        out[rows], sums[:, rows] = (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1)
    return out, sums, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)


def flash_backward(grad, q, k, v, out, sums, q_edges, k_edges, max_q, max_k, dropout, causal, *_, **options):
    scale = options.get("scale") or q.shape[2] ** -0.5
    shape = q_edges, k_edges, max_q, max_k, causal, scale, *map(options.get, ("window_size_left", "window_size_right"))
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    for rows, columns, queries, keys, values, scores in _sequences(q, k, v, *shape):
        odds, grad_out = scores.softmax(-1), grad[rows].float().transpose(0, 1)
        grad_odds = grad_out @ values.mT
        grad_scores = odds * (grad_odds - (odds * grad_odds).sum(-1, keepdim=True)) * scale
        grad_q[rows] = (grad_scores @ keys).transpose(0, 1)
        for total, by_head in (grad_k, grad_scores.mT @ queries), (grad_v, odds.mT @ grad_out):
            total[columns] = by_head.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return grad_q, grad_k, grad_v


def efficient_attention(q, k, v, bias, with_sums, dropout=0.0, causal=False, *, scale=None):
    """Its output lies by query and then by head, and its log-sum-exp is padded to 32 queries."""
    _require(q.dtype == k.dtype == v.dtype == bias.dtype, "invalid dtype for bias - should match query's dtype")
    _require(q.dtype != torch.bfloat16 or card.capability >= (8, 0), "cutlassF: no kernel found to launch!")
    _require(q.shape[:2] == k.shape[:2] and bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias: wrong shape")
    _require(len(q) <= 65535, "batch size must be at most 65535")
    for x in q, k, v, bias:
        _require(x.stride(3) == 1 and not any(step * x.element_size() % 16 for step in x.stride()[:3]), "not aligned")
    _require(with_sums and not dropout and not causal, "the stand-in lacks that")
    scores = q.float() @ k.float().mT * (scale or q.shape[3] ** -0.5) + bias
    out = (scores.softmax(-1) @ v.float()).to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    sums = torch.nn.functional.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=torch.inf)
    return out, sums, torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)


def rms_norm(x, shape, weight, eps):
    weight, eps = x.new_ones(shape) if weight is None else weight, torch.finfo().eps if eps is None else eps
    _require(x.dtype == weight.dtype and len(shape) == 1, "the fused kernel needs one precision")
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x.float() * scale * weight.float()).to(x.dtype).contiguous(), scale


def rms_norm_backward(grad, x, shape, scale, weight, wanted):
    unit, scaled = x.float() * scale, grad.float() * (1 if weight is None else weight.float())
    grad_x = scale * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    grad_weight = (grad.float() * unit).reshape(-1, *shape).sum(0)
    return grad_x.to(x.dtype).contiguous() if wanted[0] else None, grad_weight.to(x.dtype) if wanted[1] else None


def wide_mm(left, right, out_dtype):
    _require(left.dtype == right.dtype and left.dtype in _HALF, "out_dtype needs two half-precision inputs")
    _require(left.dtype == torch.float16 or card.capability >= (8, 0), "bf16 into float32 needs Ampere or newer")
    return (left.float() @ right.float()).to(out_dtype)


def wide_addmm(addend, left, right, out_dtype, *, beta=1, alpha=1, out):
    """For TRL's side of the benchmark."""
    return out.copy_(beta * addend + alpha * wide_mm(left, right, out_dtype))


def _attention(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """torch's choice of kernel. The math kernel is many launches, and holds every score."""
    grouped, backends = q.shape[-3] != k.shape[-3], torch.backends.cuda
    flash = backends.flash_sdp_enabled() and card.capability >= (8, 0) and q.dtype in _HALF and mask is None
    efficient = backends.mem_efficient_sdp_enabled() and not grouped
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    _require(mask is None or mask.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
    if (flash or efficient) and q.dim() == 4 and q.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0 and not dropout:
        _require(enable_gqa or not grouped, "the numbers of heads differ")
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, **options)[0]


def install_on_host():
    register("aten::_flash_attention_forward", flash_forward, "CPU")
    register("aten::_flash_attention_backward", flash_backward, "CPU")
    register("aten::_scaled_dot_product_efficient_attention", efficient_attention, "CPU")
    register("aten::_fused_rms_norm", rms_norm, "CPU")
    register("aten::_fused_rms_norm_backward", rms_norm_backward, "CPU")
    register("aten::mm.dtype", wide_mm, "CPU")
    register("aten::addmm.dtype_out", wide_addmm, "CPU")


def install():
    install_on_host()
    for key in "AutogradCUDA", "CUDA":
        register("aten::scaled_dot_product_attention", _attention, key)
