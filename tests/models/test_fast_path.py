"""Whatever path a model takes, it must give its own forward's log-probs, gradients and samples."""

import contextlib
import copy

import pytest
import torch
import transformers
from transformers.models.gptj import modeling_gptj

import minirl
from minirl import InputError
from minirl.data.batch import Batch, Example
from minirl.engine.decoder import RegroupingDecoder
from minirl.engine.paged_decoder import PagedDecoder
from minirl.models import fast_layers, packing
from minirl.models.policy import Policy
from minirl.ops.cpu import accumulating_in_place
from tests.toy_tokenizers import make_tokenizer
from tests.toys import FAMILIES, engine, make_model, own_logprobs, random_batch

PADDED = {"bloom", "granitemoehybrid", "lfm2", "mamba", "qwen3_5_text"}
if not hasattr(modeling_gptj, "ALL_ATTENTION_FUNCTIONS"):  # as in transformers 5.17
    PADDED.add("gptj")

# One family for each way of attending, of making logits and of keeping state. The rest are swept before a release.
REPRESENTATIVE = {"llama", "gemma2", "gpt_oss", "gpt2", "granite", "bloom", "lfm2", "mamba"}
EVERY_FAMILY = [
    pytest.param(family, marks=() if family in REPRESENTATIVE else pytest.mark.release) for family in FAMILIES
]


def policy_of(model):
    """The policy, and an untouched copy of its model on the attention that defines it."""
    stock = copy.deepcopy(model)
    stock.set_attn_implementation("eager")
    fast_layers.use_fast_layers(model, "toy", gradients=True)
    return Policy(model, None, "toy", contextlib.nullcontext), stock


def assert_matches(policy, stock, batch):
    ours, own = policy.logprobs(batch), own_logprobs(stock, batch, policy.temperature)
    torch.testing.assert_close(ours, own, rtol=0, atol=5e-5)
    upstream = torch.randn(own.shape, generator=torch.Generator().manual_seed(0))
    with accumulating_in_place(policy.model.parameters()):
        (ours * upstream).sum().backward()
    (own * upstream).sum().backward()
    ours, own = ([p.grad.flatten() for p in m.parameters() if p.grad is not None] for m in (policy.model, stock))
    assert (torch.cat(ours) - torch.cat(own)).norm() < 1e-4 * torch.cat(own).norm()


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_family_matches_its_own_forward(family, capsys):
    policy, stock = policy_of(make_model(family))
    policy.temperature = 0.7
    layout = "padded batches" if family in PADDED else "packed rows"
    assert policy.paths() == [layout, "uncompiled layers", "a tiled head"]
    assert engine(policy, 1).paths.decoder is (RegroupingDecoder if family in PADDED else PagedDecoder)
    assert len(capsys.readouterr().err.splitlines()) == (family in PADDED)  # why it is padded
    assert_matches(policy, stock, random_batch())


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_family_samples_with_its_own_log_probs(family):
    model = make_model(family)
    prompts = [example.prompt for example in random_batch(1, [1] * 4).examples]
    prompts += prompts[:2]
    generation = minirl.generate(model, prompts, max_new_tokens=8, temperature=0.7, stop_token_ids=range(40))
    assert len(set(generation.mask.sum(1).tolist())) > 1
    batch = Batch([Example(p, [c]) for p, c in zip(prompts, generation.completions(), strict=True)])
    model.set_attn_implementation("eager")
    torch.testing.assert_close(
        generation.logprobs[:, : batch.width], own_logprobs(model, batch, 0.7), rtol=0, atol=5e-5
    )


def test_rows_do_not_see_each_other():
    policy, _ = policy_of(make_model())
    a, b, longer = *random_batch(0, [2, 2]).examples, random_batch(5, [2], longest=90).examples[0]
    alone = policy.logprobs(Batch([b]))
    for neighbour in a, longer:
        beside = policy.logprobs(Batch([neighbour, b]))[2:, : alone.shape[1]]
        torch.testing.assert_close(beside, alone, rtol=0, atol=1e-5)


def test_a_shared_prompt_is_fed_once_and_only_scored_tokens_are_read():
    example = Example([1, 2, 3, 4], [[5, 6, 7], [8, 9]], trained=[[True, False, True], [True, True]])
    layout = packing.Packed(Batch([example]))
    assert layout.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 8]]
    assert layout.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 5, 4]]
    assert layout.gather(layout.inputs["input_ids"]).tolist() == [4, 6, 4, 8]
    assert layout.scatter(layout.targets).tolist() == [[5, 0, 7], [8, 9, 0]]


def test_logits_changed_in_an_undeclared_way_fall_back_to_the_models_own(capsys):
    model = make_model()
    forward = type(model).forward

    class Capped(type(model)):
        def forward(self, *args, **kwargs):
            output = forward(self, *args, **kwargs)
            output.logits = output.logits.clamp(max=50)  # no logit of the probe comes near it
            return output

    model.__class__ = Capped
    policy, stock = policy_of(model)
    assert policy.logit_transform is None
    assert "using its own logits, because it changes its logits" in capsys.readouterr().err
    assert_matches(policy, stock, batch := random_batch())
    plain, _ = policy_of(make_model())
    torch.testing.assert_close(policy.outputs(batch).entropy, plain.outputs(batch).entropy)


def test_a_head_with_layers_before_it_falls_back():
    policy, stock = policy_of(make_model("bert", is_decoder=True, pad_token_id=0))
    assert policy.logit_transform is None
    assert_matches(policy, stock, random_batch())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phimoe", {"sliding_window": 12, "num_local_experts": 4}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 12, "num_experts": 4, "moe_intermediate_size": 8}),
        (
            "llama4_text",
            {"attention_chunk_size": 12, "head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 8},
        ),
    ],
)
def test_windows_that_the_probe_cannot_see_are_kept(family, changes):
    assert_matches(*policy_of(make_model(family, **changes)), random_batch())


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(InputError, match="not a causal model"):
        policy_of(make_model("bert", pad_token_id=0))


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", pytest.param("qwen3_5_text", marks=pytest.mark.release)])
def test_the_check_reaches_the_same_verdict_in_bf16(family):
    policy, _ = policy_of(make_model(family).bfloat16())
    assert policy.layout.padded == (family in PADDED)
    assert policy.logprobs(random_batch()).dtype == torch.float32


def test_stock_attention_is_the_measure_where_eager_attention_overflows(monkeypatch):
    """As Pythia's does in fp16."""

    def overflowing(module, query, *args, **kwargs):
        return torch.full_like(query, torch.nan).transpose(1, 2), None

    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", overflowing)
    assert Policy(make_model().half(), None, "toy", contextlib.nullcontext).layout is packing.Packed


def test_a_model_that_overflows_in_fp16_is_refused_for_that():
    model = make_model().half()
    torch.nn.init.constant_(model.model.layers[0].mlp.down_proj.weight, 6e4)
    with pytest.raises(InputError, match=r"not finite.*model\.precision=fp32"):
        Policy(model, None, "toy", contextlib.nullcontext)


def test_a_model_with_an_image_encoder_trains_as_text_and_keeps_its_processor(train, tmp_path):
    text = make_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text("{}")
    train("ppo", f"model.name={tmp_path}/model", "train.steps=1")
    run = train("ppo", f"model.name={tmp_path}/model")
    assert run.metrics["kl"] != pytest.approx(0, abs=1e-4)
    assert (run.output_dir / "policy/preprocessor_config.json").is_file()
