"""Counts of work at the shape of Qwen2.5-1.5B. docs/gpu.md has today's, and the budgets are a tenth above them."""

import pytest

from minirl.core.batch import Batch
from minirl.core.example import Example
from minirl.sampling.drawing import SamplingParams, uniforms
from tests import real_shapes, toys
from tests.stand_in.card import configured, counting

FULL, LORA = ["model.precision=bf16"], ["model.precision=bf16-mixed", "model.lora.rank=16"]
# For a micro-batch of 16,384 tokens: launches, and GB read and written. For a decoded token: kernels in the graph,
# which are as many with LoRA as without.
BUDGETS = {
    "full": (FULL, 9300, 865, 1165),
    "lora": (LORA, 11_250, 1090, 1165),
    "full compiled": ([*FULL, "model.compile=true"], 4950, 445, 515),
    "lora compiled": ([*LORA, "model.compile=true"], 7350, 560, 515),
}


def counted(work, *args):
    with counting() as counts:
        work(*args)
    return counts


def pairs(rows, length=1024):
    return Batch([Example([1] * (length // 4), [[2] * (3 * length // 8)] * 2)] * rows, "cuda")


@pytest.mark.parametrize("case", BUDGETS)
def test_a_micro_batch_and_a_decoded_token(case, assemble, tmp_path, weightless):
    overrides, launches, gigabytes, kernels = BUDGETS[case]
    model = real_shapes.save_zeros(tmp_path / "model", "Qwen2.5-1.5B")
    common = f"model.name={model}", "train.micro_batch_tokens=16384"
    recipe = assemble("sft", "device=cuda", *common, "model.activation_checkpointing=true", *overrides).recipe
    recipe.step(pairs(2, 256))
    engine = toys.engine(recipe.policy, 128, compiled=True)

    def decode(tokens, rows=128):
        engine.generate([[1] * 100] * rows, uniforms(rows, tokens, 0), SamplingParams(tokens, stop_token_ids=[5]))

    decode(2)
    one, two = counted(recipe.step, pairs(16)), counted(recipe.step, pairs(32))
    short, long = counted(decode, 16), counted(decode, 32)
    found = {
        "launches": two.launches.total() - one.launches.total(),
        "gigabytes": (two.traffic.total() - one.traffic.total()) / 1e9,
        "kernels": (long.replayed - short.replayed) / 16,
        "launches per token": (long.launches.total() - short.launches.total()) / 16,
        "syncs per token": (long.syncs.total() - short.syncs.total()) / 16,
    }
    print(case, found)
    budget = dict(zip(found, (launches, gigabytes, kernels, 15, 1 / 8), strict=True))
    assert {name: count for name, count in found.items() if not 0 < count <= budget[name]} == {}
    assert one.syncs == two.syncs
    assert long.captures == 1
    assert not two.unaligned
    assert not any(counts.compilations for counts in (one, two, short, long, counted(decode, 3, 37)))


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
    batch = Batch(trainer.data.take(range(8)), "cuda")
    for reference in trainer.references:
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
    assert "sampling by CUDA graph" in said
    assert run.metrics["loss_scale"] > 1
    assert counts.launches["_scaled_dot_product_flash_attention_for_cpu"] > 0
    merges = sum(count for name, count in counts.launches.items() if "embedding_bag" in name)  # a softmax over blocks
    assert (counts.launches["_softmax"], counts.launches["_safe_softmax"]) == (merges, 0)


def test_loading_fetches_no_kernel(train, tmp_path, monkeypatch):
    models = [toys.save_model(tmp_path / family, family) for family in ("llama", "rwkv")]
    # Given ninja, RWKV asks for one whatever `use_kernels` says.
    monkeypatch.setattr("transformers.models.rwkv.modeling_rwkv.is_ninja_available", lambda: True)
    for model in models:
        assert train("sft", "device=cuda", "model.precision=fp32", f"model.name={model}", out=f"{model}-run").step == 2
