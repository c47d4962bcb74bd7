"""Counts of work at the shape of Qwen2.5-1.5B. docs/testing.md has today's, and the budgets are a tenth above them."""

from functools import partial

import pytest
import torch

from minirl import seeds
from minirl.data.batch import Batch, Example
from minirl.engine.generator import generate_all
from minirl.engine.sampling import SamplingParams, uniforms
from tests import real_shapes, toys
from tests.cuda.selection import cases
from tests.stand_in.card import configured, counting

FULL, LORA = ["model.precision=bf16"], ["model.precision=bf16-mixed", "model.lora.rank=16"]
# For a micro-batch of 16,384 tokens: launches, and GB read and written. For a decoded token: kernels in the graph,
# which are as many with LoRA as without.
BUDGETS = {
    "full": (FULL, 7450, 800, 815),
    "lora": (LORA, 11_250, 1090, 815),
    "full compiled": ([*FULL, "model.compile=true"], 4500, 430, 510),
    "lora compiled": ([*LORA, "model.compile=true"], 7350, 560, 510),
}
# For a decode step: groups, rows in each, and the tokens of a prompt and of a completion so far. Then the most bytes
# that it may move, as a multiple of the weights and the cache, uncompiled and compiled. Many short rows have little
# cache to set against the passes over their activations.
WORKLOADS = {
    (16, 8, 200, 1800): (1.15, 1.15),
    (128, 1, 16, 850): (1.2, 1.15),
    (16, 8, 100, 256): (1.32, 1.26),
    (2, 8, 100, 400): (1.15, 1.15),
}


def counted(work, *args):
    with counting() as counts:
        work(*args)
    return counts


def pairs(rows, length=1024):
    return Batch([Example([1] * (length // 4), [[2] * (3 * length // 8)] * 2)] * rows, "cuda")


@pytest.mark.parametrize("case", cases(BUDGETS, in_ci=["full", "lora compiled"]))
def test_a_micro_batch_and_a_decoded_token(case, assemble, tmp_path, weightless):
    overrides, launches, gigabytes, kernels = BUDGETS[case]
    model = real_shapes.save_zeros(tmp_path / "model", "Qwen2.5-1.5B")
    common = f"model.name={model}", "train.micro_batch_tokens=16384"
    recipe = assemble("sft", "device=cuda", *common, "model.activation_checkpointing=true", *overrides).recipe
    recipe.step(pairs(2, 256))
    engine = toys.engine(recipe.policy, 128, online=True)

    def decode(tokens, rows=128):
        params = SamplingParams(tokens, stop_token_ids=[5])
        generate_all(engine, [[1] * 100] * rows, params, uniforms(rows, tokens, seeds.generator(0)))

    decode(2)
    one, two = counted(recipe.step, pairs(16)), counted(recipe.step, pairs(32))
    short, long = counted(decode, 16), counted(decode, 32)
    found = {
        "launches": two.launches.total() - one.launches.total(),
        "gigabytes": (two.traffic.total() - one.traffic.total()) / 1e9,
        "kernels": (long.replayed - short.replayed) / 16,
        "launches per token": (long.launches.total() - short.launches.total()) / 16,
    }
    print(case, found)
    budget = dict(zip(found, (launches, gigabytes, kernels, 13), strict=True))
    assert {name: count for name, count in found.items() if not 0 < count <= budget[name]} == {}
    assert one.syncs == two.syncs
    assert long.idle == short.idle  # whenever the host waits for tokens, the device has further steps to take
    assert (long.captures, counted(decode, 3, 37).captures) == (0, 0)
    assert not two.unaligned
    assert not any(counts.compilations for counts in (one, two, short, long, counted(decode, 3, 37)))
    for workload, most in WORKLOADS.items():
        moved, held = step_traffic(engine, *workload)
        print(case, workload, f"{moved / held:.3f}")
        assert 1 < moved / held <= most["compiled" in case]


def step_traffic(engine, groups, size, prompt, length):
    """The bytes that a decode step moves, and those of the weights in bf16 and of the tokens that the cache holds."""
    with engine.scheduler(SamplingParams(4096)) as scheduler:
        decoder = scheduler.decoder
        rows = [row for group in decoder.start([[1] * prompt] * groups, [size] * groups)[0] for row in group]
        for row in rows:
            row.own.length += length
        tokens, draws = torch.zeros(len(rows), dtype=torch.long).cuda(), torch.zeros(len(rows)).cuda()
        decoder.select(rows, 2)
        decoder.step(tokens, partial(scheduler.draw, []), draws)
        counts = counted(decoder.step, tokens, partial(scheduler.draw, []), draws)
        each_token = sum(x[0, :, 0].nbytes for layer in decoder.cache.own.layers for x in layer)
    weights = sum(2 * p.numel() for name, p in engine.policy.model.named_parameters() if "lora_" not in name)
    return counts.traffic.total(), weights + each_token * groups * (prompt + size * length)


def test_an_update_of_bf16_weights_moves_at_most_20_bytes_for_each(assemble, tmp_path, weightless):
    model = real_shapes.save_zeros(tmp_path / "model", "Qwen2.5-1.5B")
    trainer = assemble("sft", "device=cuda", f"model.name={model}", *FULL)
    weights = trainer.optimizer.parameters.values()
    for _ in range(2):  # the first makes the state
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        with counting() as counts:
            trainer.learner._gradient_norm()
            trainer.learner._clip_and_step(0.0, norm=100.0)
    each = counts.traffic.total() / sum(weight.numel() for weight in weights)
    print(f"{each:.1f} bytes a weight, with the gradient's norm and clipping")
    assert 14 <= each <= 20
    assert counts.launches["step_adamw"] == len(weights)


@pytest.mark.parametrize(
    ("recipe", "overrides", "budget"),
    [
        ("dpo", ["model.precision=fp16-mixed"], 6),
        ("dpo", ["optimizer.in_backward=true", "optimizer.max_grad_norm=null", "train.micro_batch_tokens=auto"], 6),
        *((recipe, [], 6) for recipe in ("dpo", "bco", "sft", "reward")),  # the metrics, the norm, and four for timers
        ("kto", [], 9),
        *((recipe, [], 21) for recipe in toys.ONLINE),
    ],
)
def test_a_steps_waits_do_not_grow_with_its_micro_batches(assemble, recipe, overrides, budget):
    trainer = assemble(recipe, "device=cuda", "train.micro_batch_tokens=1000", *overrides)
    batch = Batch(trainer.run.data.take(range(8)), "cuda")
    for reference in trainer.run.references:
        reference.prepare([batch], 1)
    trainer.step(batch, 0.0)
    whole = counted(trainer.step, batch, 0.0)
    trainer.learner.size.value = 1
    assert counted(trainer.step, batch, 0.0).syncs == whole.syncs
    assert whole.syncs.total() <= budget, whole.syncs


def test_a_vocabulary_of_odd_size_keeps_its_products_aligned(assemble, tmp_path, weightless):
    model = real_shapes.save_zeros(tmp_path / "model", "Qwen2.5-0.5B", vocab_size=50257, num_hidden_layers=1)
    recipe = assemble("sft", "device=cuda", f"model.name={model}").recipe
    assert all("81)" in product or "(81," in product for product in counted(recipe.step, pairs(3, 200)).unaligned)


def test_a_card_without_bf16_scales_fp16_and_avoids_the_math_kernel(train, assemble, capsys):
    with configured(capability=(7, 5)):
        counts = counted(assemble("grpo", "device=cuda", "model.lora.rank=4").step)  # self-checks use eager attention
        run = train("grpo", "device=cuda", "model.lora.rank=4")
        in_backward = "optimizer.in_backward=true", "optimizer.max_grad_norm=null"
        assert "loss_scale" not in train("sft", "device=cuda", *in_backward, out="fp32").metrics
    said = capsys.readouterr().err
    assert "in fp16-mixed" in said
    assert "because it is on a card older than Ampere" in said
    assert "using torch's attention to sample" in said
    assert "sampling by CUDA graph from a paged cache" in said
    assert "no bf16" not in said
    assert run.metrics["loss_scale"] > 1
    assert counts.launches["_scaled_dot_product_flash_attention_for_cpu"] > 0
    merges = sum(count for name, count in counts.launches.items() if "embedding_bag" in name)  # a softmax over blocks
    assert (counts.launches["_softmax"], counts.launches["_safe_softmax"]) == (merges, 0)


@pytest.mark.parametrize("asked", ["precision=bf16", "precision=bf16-mixed", "frozen_precision=bf16"])
def test_a_card_without_bf16_says_that_it_emulates_it(train, capsys, asked):
    with configured(capability=(7, 5)):
        train("sft", "device=cuda", "model.precision=fp32", f"model.{asked}")
    assert f"model.{asked.partition('=')[0]}: this card has no bf16" in capsys.readouterr().err


def test_loading_fetches_no_kernel(train, tmp_path, monkeypatch):
    models = [toys.save_model(tmp_path / family, family) for family in ("llama", "rwkv")]
    # Given ninja, RWKV asks for one whatever `use_kernels` says.
    monkeypatch.setattr("transformers.models.rwkv.modeling_rwkv.is_ninja_available", lambda: True)
    for model in models:
        assert train("sft", "device=cuda", "model.precision=fp32", f"model.name={model}", out=f"{model}-run").step == 2
