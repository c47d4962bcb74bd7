"""minirl's kernels, compiled as their launches would be on three cards. The budgets are a quarter above the counts.

Instructions have a budget because a kernel that moves few bytes can still repeat enough arithmetic to double a step.
"""

import importlib.util
from itertools import product

import pytest
import torch

from tests import stand_in

if stand_in.ACTIVE or importlib.util.find_spec("triton") is None:
    pytest.skip("it needs Triton's compiler", allow_module_level=True)

from minirl.engine.paged_cache import BLOCK_SIZES
from minirl.ops.cuda import bf16_updates, decode_attention, grouped_products, token_draw
from tests.cuda.selection import cases
from tests.machine_code.cubins import CARDS, compiling_for

pytestmark = pytest.mark.slow

# Heads, key heads, the sizes of a key and a value, their type and further options. Then the most instructions that a
# thread may run in the loop over tiles, for a row's own spans and for shared ones.
ATTENTION = {
    "Qwen2.5-1.5B": (12, 2, 128, 128, torch.bfloat16, {}, 500, 700),
    "Qwen3-0.6B": (16, 8, 128, 128, torch.float16, {}, 500, 700),
    "gpt-oss": (64, 8, 64, 64, torch.bfloat16, {"sinks": torch.zeros(64).bfloat16(), "window": 128}, 380, 840),
    "Gemma 2": (8, 4, 256, 256, torch.bfloat16, {"softcap": 50.0, "window": 4096}, 550, 1160),
    "Gemma 4": (8, 2, 512, 512, torch.bfloat16, {}, 420, 680),
    "DeepSeek-V2": (16, 16, 192, 128, torch.bfloat16, {}, 500, 870),
    "GPT-2": (12, 12, 64, 64, torch.float32, {}, 660, 940),
}


def assert_fits(code, architecture):
    assert code.spilled == 0, code.name
    assert code.shared <= CARDS[architecture]
    assert code.registers * code.threads <= 2**16


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("architecture", "model"),
    cases(product(CARDS, ATTENTION), in_ci=[(80, "gpt-oss"), (89, "Gemma 2"), (90, "Qwen2.5-1.5B")]),
)
def test_paged_attention(architecture, model, monkeypatch):
    heads, key_heads, k_dim, v_dim, dtype, options, *budgets = ATTENTION[model]
    monkeypatch.setattr(decode_attention, "processors", lambda device: 128)
    inputs = [zeros(16, *shape, dtype=dtype) for shape in ((heads, k_dim), (key_heads, k_dim), (key_heads, v_dim))]
    pools = [decode_attention.Spans(zeros(99, 6), zeros(16), zeros(4).long(), size) for size in BLOCK_SIZES]
    parts = decode_attention.Parts(zeros(17), zeros(9, heads, v_dim).float(), zeros(9, heads).float())
    options = {"scale": 0.1, "window": None, "softcap": None, "sinks": None} | options
    with compiling_for(architecture) as found:
        decode_attention.paged_attention(*inputs, zeros(3, 16).long(), *pools, parts, **options)
    for code, budget in zip(found, [*budgets, 270], strict=True):
        assert_fits(code, architecture)
        assert len(code.loops[0]) <= budget, code.name
    for code in found[:2]:  # tensor cores multiply, while the next tile is fetched 16 bytes at a time
        assert all(any(name in line for line in code.loops[0]) for name in ("MMA", "LDGSTS.E.BYPASS.128"))


@pytest.mark.parametrize(("architecture", "vocab"), cases(product(CARDS, [151936, 50257]), in_ci=[(89, 151936)]))
def test_drawing(architecture, vocab):
    with compiling_for(architecture) as found:
        token_draw.draw(torch.zeros(2, vocab), torch.zeros(2), torch.zeros(4), torch.zeros(4))
    (code,) = found
    assert_fits(code, architecture)
    assert 0 < max(map(len, code.loops)) <= 300  # for eight logits, or for four under eight bounds


@pytest.mark.parametrize("architecture", cases(CARDS, in_ci=[80]))
def test_updates(architecture):
    tensors, options = torch.zeros(4, 4096).bfloat16(), {"betas": (0.9, 0.99), "eps": 1, "weight_decay": 0}
    with compiling_for(architecture) as found:
        bf16_updates.adamw(*tensors, step=1, lr=1, grad_scale=1, seed=1, **options)
        bf16_updates.round_into(*tensors[:3], seed=1)
        bf16_updates.round_into(tensors[0], tensors[1].float(), None, seed=1)
    for code, budget in zip(found, (110, 55, 55), strict=True):  # for each weight
        assert_fits(code, architecture)
        assert len(code.instructions) * code.threads / bf16_updates._TILE <= budget


@pytest.mark.parametrize("architecture", cases(CARDS, in_ci=[89]))
def test_grouped_products(architecture):
    """At the shapes of Qwen3-30B-A3B and gpt-oss, for a decode step and for a micro-batch."""
    half = torch.bfloat16
    table, ends = zeros(256, 2).float(), zeros(4).long()
    stacks = [
        (zeros(4, 1536, 2048, dtype=torch.float32), 2048, None, None),
        (zeros(4, 2880, 5760, dtype=half).mT, 2880, None, None),
        (zeros(4, 1536, 1024, dtype=torch.uint8), 2048, zeros(4, 1536, 32, dtype=half), table),
        (zeros(4, 5760, 1440, dtype=torch.uint8), 2880, zeros(4, 5760, 90, dtype=torch.uint8), table),
        (zeros(4, 2, 2048, dtype=torch.float32), 2048, None, None),
        (zeros(4, 1536, 2, dtype=half), 2, None, None),
    ]
    with compiling_for(architecture) as found:
        for values, inputs, *packing in stacks:
            for rows in 8, 512:
                x, y = zeros(rows, inputs, dtype=half), zeros(rows, values.shape[1], dtype=half)
                grouped_products.multiply(y, x, ends, values, inputs, *packing, backward=False)
            grouped_products.multiply(x, y, ends, values, inputs, *packing, backward=True)
            if values.is_floating_point():
                grouped_products.add_up(torch.zeros_like(values).contiguous(), y, x, ends)
    assert len(found) == 22
    for code in found:
        assert_fits(code, architecture)
        assert any("MMA" in line for line in code.instructions)
