"""Mixtures of experts on CUDA: the grouped products' kernels, and runs that use them."""

import random

import pytest
import torch

from minirl.ops.grouped import Matrices, grouped_linear, sort_into_groups
from tests import stand_in, toys
from tests.cuda.selection import cases

pytestmark = pytest.mark.usefixtures("flash")


def random_matrices(kind, groups, outputs, inputs):
    """Matrices of some kind on the card, and the numbers that they stand for."""
    if kind == "plain":
        values = torch.randn(groups, outputs, inputs)
        return Matrices(values.cuda().requires_grad_(), inputs), values
    if kind == "transposed":
        values = torch.randn(groups, inputs, outputs)
        return Matrices(values.cuda().mT.requires_grad_(), inputs), values.mT
    block = 64 if kind == "nf4" else 32
    blocks = -(-inputs // block)
    codes, table = torch.randint(256, (groups, outputs, blocks * block // 2)), torch.randn(256, 2)
    if kind == "nf4":
        scales = sizes = torch.rand(groups, outputs, blocks).bfloat16()
    else:
        scales = torch.randint(124, 129, (groups, outputs, blocks)).byte()
        sizes = 2.0 ** (scales.int() - 127)
    numbers = (table[codes].flatten(2) * sizes.repeat_interleave(block, 2))[..., :inputs]
    return Matrices(codes.byte().cuda(), inputs, scales.cuda(), table.cuda()), numbers


@pytest.mark.parametrize("seed", cases(range(24), in_ci=range(8)))
def test_grouped_products(seed, interpreted):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    groups, outputs, inputs = draw.choice([1, 3, 5]), draw.choice([2, 24, 70]), draw.choice([3, 64, 96, 130])
    dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    matrices, numbers = random_matrices(["plain", "transposed", "nf4", "mxfp4"][seed % 4], groups, outputs, inputs)
    used = draw.sample(range(groups), draw.randint(1, groups))
    choices = torch.tensor(draw.choices(used, k=draw.choice([1, 20, 150])))
    order, ends = sort_into_groups(choices[:, None].cuda(), groups)

    x = torch.randn(len(choices), inputs).to(dtype)
    upstream = torch.randn(len(choices), outputs).to(dtype)
    on_card = x.cuda().requires_grad_()
    ours = grouped_linear(on_card, matrices, ends, fused=True)
    ours.backward(upstream.cuda())
    x, numbers = x.double().requires_grad_(), numbers.to(dtype).double().requires_grad_()
    expected = torch.einsum("si,soi->so", x, numbers[choices[order.cpu()]])
    expected.backward(upstream.double())

    pairs = [(ours, expected), (on_card.grad, x.grad)]
    if matrices.scales is None:
        pairs.append((matrices.values.grad, numbers.grad))
    for found, exact in pairs:
        assert (found.cpu() - exact).abs().max() <= max(1e-5, torch.finfo(dtype).eps) * exact.abs().max()


@pytest.mark.parametrize(
    ("family", "settings"),
    cases(
        [
            (
                "qwen3_moe",
                "model.lora.rank=4 model.quantize=nf4 model.compile=true model.activation_checkpointing=true",
            ),
            ("gpt_oss", "model.lora.rank=4 model.quantize=nf4 model.activation_offloading=true"),
            ("mixtral", "model.precision=bf16"),
            ("glm4_moe", "model.lora.rank=4"),
            ("glm4_moe", "model.compile=true"),
        ],
        in_ci=[("gpt_oss", "model.lora.rank=4 model.quantize=nf4 model.activation_offloading=true")],
    ),
)
def test_a_run_is_packed_and_graphed_and_no_layer_waits(family, settings, assemble, tmp_path, refused):
    def waits(layers):
        kinds = {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2)} if family == "gpt_oss" else {}
        model = toys.save_model(tmp_path / f"model{layers}", family, num_hidden_layers=layers, **kinds)
        overrides = "device=cuda", f"model.name={model}", "rollout.stop_token_ids=[]", *settings.split()
        trainer = assemble("grpo", *overrides)
        assert "sampling by CUDA graph with Triton kernels" in trainer.setup.paths()["policy"]
        assert not trainer.learner.padded
        metrics = trainer.step()
        assert metrics["sampler_gap"] < 0.1
        assert 0.25 < metrics["experts/evenness"] <= 1
        if not stand_in.ACTIVE:
            return 0
        from tests.stand_in.card import counting

        batch = toys.random_batch()
        policy = trainer.learner.policy
        policy.hold(policy.activations._replace(offloaded=False))
        with counting() as counts:
            policy.logprobs(type(batch)(batch.examples, "cuda")).sum().backward()
        return counts.syncs.total()

    assert waits(2) == waits(4)
    assert [reason for reason in refused if "sinks" not in reason] == []
