"""Mixtures of experts against their own forward pass, and against peft and bitsandbytes."""

import json
import math
import weakref
from collections import Counter
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from minirl.cli import main
from minirl.config.settings import LoraSettings, ModelSettings
from minirl.errors import InputError
from minirl.models import experts, families, quantization, streaming
from minirl.models import load as loading
from minirl.models.load import load_model
from minirl.models.source import ModelSource
from minirl.runs.former_models import Format2Source
from minirl.runtime import Runtime
from tests import toys
from tests.toys import MIXTURES


def saved(folder, family, **changes):
    toys.save_model(folder, family, **changes)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in model.named_parameters():
        if "bias" in name:  # they start at 0
            weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return folder


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def draw_adapters(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)


def assert_same_function(policy, own, atol=1e-4):
    """Log-probs, and the gradients of all weights that train."""
    batch = toys.random_batch()
    ours, theirs = policy.logprobs(batch), toys.own_logprobs(own, batch)
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)
    ours.sum().backward()
    theirs.sum().backward()
    own_gradients = {name.removeprefix("base_model.model."): x.grad for name, x in own.named_parameters()}
    for name, weight in policy.named_parameters().items():
        assert (weight.grad - own_gradients[name]).norm() <= 1e-3 * own_gradients[name].norm(), name


@pytest.mark.parametrize("family", MIXTURES)
def test_full_training_has_the_models_own_gradients(family, load, tmp_path, capsys):
    policy = load(saved(tmp_path, family))
    assert "because it" not in capsys.readouterr().err
    assert_same_function(policy, stock(tmp_path))


@pytest.mark.parametrize("family", MIXTURES)
def test_lora_adapts_the_experts_by_default_and_peft_loads_it(family, load, tmp_path):
    policy = load(saved(tmp_path / "model", family), rank=4)
    draw_adapters(policy.model)
    policy.save(tmp_path / "adapter")
    tensors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    last = "base_model.model.model.layers.1.mlp"
    assert tensors[f"{last}.experts.base_layer.lora_A.weight"].shape == (4 * 2, 32)  # half the rank for each
    assert f"{last}.experts.lora_B.weight" in tensors
    assert (f"{last}.shared_experts.gate_proj.lora_A.weight" in tensors) == (family == "glm4_moe")
    assert not [name for name in tensors if ".gate." in name or "router" in name]
    theirs = peft.PeftModel.from_pretrained(stock(tmp_path / "model"), tmp_path / "adapter", is_trainable=True)
    assert_same_function(policy, theirs)


def test_lora_leaves_out_layers_whose_adapters_peft_would_lose(load, tmp_path, monkeypatch):
    """As with Laguna and Mistral Large 4, whose renamings of checkpoints go wrong on an adapter."""
    set_state = peft.set_peft_model_state_dict

    def misnaming(model, state):
        return set_state(model, {name.replace("shared_experts", "shared_experts."): x for name, x in state.items()})

    folder = saved(tmp_path / "model", "glm4_moe")
    with monkeypatch.context() as patch:
        patch.setattr(peft, "set_peft_model_state_dict", misnaming)
        policy = load(folder, rank=4)
        named = ModelSettings(name=str(folder), lora=LoraSettings(rank=4, targets=["q_proj", "up_proj"]))
        with pytest.raises(InputError, match=r"shared_experts\.up_proj wrongly.*out of model\.lora\.targets"):
            ModelSource(str(folder), "model.name").add_adapters(stock(folder), named)
    adapted = " ".join(policy.named_parameters())
    assert "shared_experts" not in adapted
    assert all(part in adapted for part in ("q_proj", "mlp.up_proj", "mlp.experts"))
    draw_adapters(policy.model)
    policy.save(tmp_path / "adapter")
    assert_same_function(policy, peft.PeftModel.from_pretrained(stock(folder), tmp_path / "adapter", is_trainable=True))


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("family", MIXTURES)
def test_an_adapter_that_peft_made_is_continued_and_merged(family, quantize, load, tmp_path):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=stacks)
    theirs = peft.get_peft_model(stock(saved(tmp_path / "model", family)), config)
    draw_adapters(theirs)
    theirs.save_pretrained(tmp_path / "adapter")
    policy = load(tmp_path / "adapter", rank=3, quantize=quantize)
    if quantize == "nf4":
        theirs = peft.PeftModel.from_pretrained(rounded(tmp_path / "model"), tmp_path / "adapter", is_trainable=True)
    assert_same_function(policy, theirs)
    if quantize == "none":
        batch = toys.random_batch()
        torch.testing.assert_close(
            load(tmp_path / "adapter").logprobs(batch), policy.logprobs(batch), atol=1e-4, rtol=0
        )


def rounded(folder):
    """The stock model with the numbers that bitsandbytes' NF4 makes of its linear layers and experts."""
    functional = quantization.import_bitsandbytes().functional

    def through_nf4(x):
        return functional.dequantize_4bit(*functional.quantize_4bit(x.contiguous(), blocksize=64, quant_type="nf4"))

    model = stock(folder)
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            stack = weight.data.mT if model.config.model_type == "gpt_oss" else weight.data
            inputs = stack.shape[2]
            stack.copy_(through_nf4(torch.nn.functional.pad(stack, (0, -inputs % 64)))[..., :inputs])
        elif name.endswith("_proj.weight"):
            weight.data = through_nf4(weight.data)
    return model


def test_nf4_packs_each_stack_before_the_next_is_read(load, tmp_path, monkeypatch):
    seen = []
    pack = quantization.pack_experts

    def watching(module, name, weight):
        if weight.dim() == 3 and name in ("gate_up_proj", "down_proj"):
            assert all(earlier() is None for earlier in seen)
            seen.append(weakref.ref(weight))
        return pack(module, name, weight)

    monkeypatch.setattr(quantization, "pack_experts", watching)
    folder = saved(tmp_path, "qwen3_moe", hidden_size=64, moe_intermediate_size=64)
    model = load(folder, rank=2, quantize="nf4").model
    assert len(seen) == 4
    for module in families.experts(model).values():
        assert sum(x.nbytes for x in module.parameters()) < 0.75 * 4 * 3 * 64 * 64 + 2 * 2048


class Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.shapes[tuple(sorted(result.shape))] += 1
        return result


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_no_pass_builds_a_stack_of_experts(quantize, load, tmp_path):
    policy = load(saved(tmp_path, "mixtral"), rank=2, quantize=quantize)
    with Sizes() as sizes:
        policy.logprobs(toys.random_batch()).sum().backward()
    assert sizes.shapes[1, 4, 32]  # an adapter's gradient
    assert not sizes.shapes[4, 32, 96] + sizes.shapes[4, 32, 48]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["q_proj"], {"q_proj"}),
        (["experts"], {"experts", "base_layer"}),
        (["down_proj"], {"experts", "down_proj"}),
        (["o_proj", "gate_proj", "up_proj"], {"o_proj", "gate_proj", "up_proj", "experts"}),
    ],
)
def test_targets_choose_among_the_stacks(targets, expected, load, tmp_path):
    policy = load(saved(tmp_path / "model", "glm4_moe"), rank=2, targets=targets)
    assert {name.split(".")[-4] for name in policy.named_parameters()} == expected
    policy.save(tmp_path / "adapter")
    again = load(tmp_path / "adapter", rank=2, targets=targets)
    torch.testing.assert_close(again.named_parameters(), policy.named_parameters())
    with pytest.raises(InputError, match="is an adapter with targets"):
        load(tmp_path / "adapter", rank=2, targets=["k_proj"])


def test_experts_that_compute_something_else_keep_their_own_pass(load, tmp_path, monkeypatch, capsys):
    mixture = experts._mixture
    monkeypatch.setattr(experts, "_mixture", lambda *args, **kwargs: 1.01 * mixture(*args, **kwargs))
    assert_same_function(load(saved(tmp_path, "mixtral")), stock(tmp_path))
    assert "using its own experts, because it gets other values" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot be quantised"):
        load(tmp_path, rank=2, quantize="nf4")


def test_a_run_logs_how_evenly_the_trained_tokens_use_the_experts(assemble, tmp_path):
    folder = saved(tmp_path / "model", "qwen3_moe")
    results = []
    for settings in [], ["train.micro_batch_tokens=8", "model.activation_checkpointing=true"]:
        trainer = assemble("sft", f"model.name={folder}", *settings)
        results.append({name: x for name, x in trainer.step().items() if name.startswith("experts/")})

    counts = [Counter(), Counter()]
    for example in trainer.batch(1).examples:
        ids = torch.tensor([example.prompt + example.completions[0]])
        for layer, logits in zip(counts, stock(folder)(ids, output_router_logits=True).router_logits, strict=True):
            layer.update(logits[len(example.prompt) - 1 : -1].topk(2).indices.flatten().tolist())
    shares = [[count / layer.total() for count in layer.values()] for layer in counts]
    evenness = sum(math.exp(-sum(p * math.log(p) for p in layer)) / 4 for layer in shares) / 2
    expected = {"experts/evenness": evenness, "experts/busiest": sum(4 * max(layer) for layer in shares) / 2}
    assert results == [pytest.approx(expected)] * 2


@pytest.mark.parametrize(
    ("recipe", "family", "quantize"),
    [("grpo", "gpt_oss", "nf4"), ("ppo", "glm4_moe", "none"), ("dpo", "mixtral", "nf4")],
)
def test_runs_with_adapted_experts_resume_exactly(recipe, family, quantize, train, tmp_path):
    settings = f"model.name={saved(tmp_path / 'model', family)}", "model.lora.rank=2", f"model.quantize={quantize}"
    train(recipe, *settings, "train.steps=1")
    resumed = train(recipe, *settings, "train.steps=3")
    toys.assert_same_run(resumed, train(recipe, *settings, "train.steps=3", out="whole"))
    assert resumed.metrics.get("sampler_gap", 0) < 1e-4
    assert all(x.any() for name, x in toys.weights(resumed).items() if "experts.lora_B" in name)


def test_a_reward_models_adapted_experts_are_merged(train, tmp_path):
    folder = saved(tmp_path / "model", "mixtral")
    run = train("reward", f"model.name={folder}", "model.lora.rank=2").output_dir
    assert json.loads((run / "reward/config.json").read_text())["architectures"] == ["MixtralForSequenceClassification"]
    base, merged = (load_file(each / "model.safetensors") for each in (folder, run / "reward"))
    assert merged.keys() - base.keys() == {"score.weight"}
    moved = {name.split(".")[-2] for name in merged if name in base and not merged[name].equal(base[name])}
    assert moved == {"q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3"}


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize(("recipe", "quantize"), [("sft", "nf4"), ("reward", "none")])
def test_a_model_beyond_the_hosts_memory_is_merged_on_disk(recipe, quantize, train, tmp_path, monkeypatch):
    folder = saved(tmp_path / "model", "mixtral", tie_word_embeddings=True)
    settings = f"model.name={folder}", "model.lora.rank=2", f"model.quantize={quantize}"
    assert main(["export", str(train(recipe, *settings).output_dir), str(tmp_path / "plain")]) == 0

    merged = []
    save_model = loading.save_model
    monkeypatch.setattr(loading, "save_model", lambda model, *rest: merged.append(model) or save_model(model, *rest))
    monkeypatch.setattr(streaming, "_LEAST_MAPPED", 1)
    monkeypatch.setattr(loading, "psutil", SimpleNamespace(virtual_memory=lambda: SimpleNamespace(total=1000)))
    assert main(["export", str(train(recipe, *settings, out="large").output_dir), str(tmp_path / "mapped")]) == 0
    (model,) = merged
    assert all(map(streaming.is_mapped, model.base_model.parameters()))
    assert len(list((tmp_path / "mapped").glob("*.safetensors"))) == 3  # one for each layer, and the rest
    assert not list((tmp_path / "mapped").glob("tmp*"))
    torch.testing.assert_close(tensors_in(tmp_path / "mapped"), tensors_in(tmp_path / "plain"), rtol=0, atol=0)


def test_a_run_of_an_earlier_format_keeps_its_experts_plain(tmp_path):
    source = Format2Source(str(saved(tmp_path, "glm4_moe")), "model.name")
    settings = ModelSettings(name=source.name, quantize="nf4", lora=LoraSettings(rank=2))
    policy = load_model(source, "policy", Runtime("cpu"), settings)
    assert all(".self_attn." in name for name in policy.named_parameters())
    assert not quantization.has_packed_experts(policy.model)
