"""A model is computed as it computes itself, and an export works wherever its base does."""

import itertools
import json
import shutil
import stat
from datetime import date
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import minirl
from minirl.export.folder import add_older_keys
from tests import toys
from tests.toy_tokenizers import TEMPLATES


def own_loss(model, texts):
    tokenizer = toys.make_tokenizer()
    rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    return total / sum(ids.shape[1] - 1 for ids in rows)


def first_loss(run, texts, *overrides, **options):
    toys.write_rows("pairs.jsonl", [{"text": text} for text in texts])
    return toys.lines(run("sft", *overrides, **options))[0]["loss"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "adapted",
    [
        pytest.param({"target_modules": ["embed_tokens"]}, marks=pytest.mark.release),
        pytest.param({"target_modules": ["lm_head"]}, marks=pytest.mark.release),
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ],
    ids=range(4),
)
def test_an_adapter_on_one_end_of_a_tied_model_leaves_the_other_end(run, command, adapted):
    toys.save_model("model", tie_word_embeddings=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("model"), peft.LoraConfig(r=2, **adapted))
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data.normal_(std=0.3)
    model.save_pretrained("adapter")
    expected = pytest.approx(own_loss(model, ["The film was good"]), rel=1e-4)
    assert first_loss(run, ["The film was good"], "model.name=adapter", "optimizer.lr=0") == expected
    assert toys.lines(run("sft", "model.name=adapter", "optimizer.lr=0", "train.steps=3"))[-1]["loss"] == expected
    assert command("export", "runs/a", "out")[0] == 0
    assert own_loss(AutoModelForCausalLM.from_pretrained("out"), ["The film was good"]) == expected


def long_rope(original=16):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [3.0, 5.0, 7.0, 9.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": original} | factors
    return {"rope_parameters": rope, "original_max_position_embeddings": original}


@pytest.mark.parametrize("tokens", [1, 512])
def test_long_rope_trains_each_row_as_it_is_alone(run, tokens):
    model = AutoModelForCausalLM.from_pretrained(toys.save_model("model", "phi3", **long_rope()))
    texts = ["1234567890" * 3, "12345", "123456789012345", "1234567890123456"]
    assert first_loss(run, texts, f"train.micro_batch_tokens={tokens}") == pytest.approx(
        own_loss(model, texts), rel=1e-5
    )

    toys.write_rows("pairs.jsonl", [{"prompt": "12345", "chosen": "678", "rejected": "67890" * 5}])
    line = toys.lines(run("dpo", out="b"))[0]
    for side, text in ("chosen", "12345678"), ("rejected", "12345" + "67890" * 5):
        ids = torch.tensor([*toys.make_tokenizer().encode(text), 2])
        logps = model(ids[None]).logits[0, :-1].log_softmax(1)[range(len(ids) - 1), ids[1:]]
        assert line[f"logps/{side}"] == pytest.approx(logps[4:].sum().item(), rel=1e-5)


MOSHI = {"sliding_window": 12, "ffn_dim": 48, "num_codebooks": 1, "audio_vocab_size": 8}


@pytest.mark.parametrize(
    ("family", "batch_size"),
    [
        ("phi3", 2),
        ("moshi", 8),
        pytest.param("phi3", 8, marks=pytest.mark.release),
        pytest.param("moshi", 2, marks=pytest.mark.release),
    ],
)
def test_each_token_is_sampled_as_the_model_gives_it_for_that_row_alone(family, batch_size):
    model = toys.make_model(family, **{"phi3": long_rope(), "moshi": MOSHI}[family])
    prompts = [list(range(7, 7 + size)) for size in (3, 12, 12, 15, 16, 16, 17, 30)]
    found = minirl.generate(model, prompts, max_new_tokens=8, batch_size=batch_size)
    for prompt, tokens, logps in zip(prompts, found.completions(), found.logprobs, strict=True):
        own = [
            model(torch.tensor([prompt + tokens[:n]])).logits[0, -1].log_softmax(0)[id] for n, id in enumerate(tokens)
        ]
        torch.testing.assert_close(logps, torch.stack(own).detach(), atol=1e-4, rtol=0)


def test_the_usual_targets_adapt_a_mixture_of_experts(run, command):
    toys.save_model("model", "qwen3_moe")
    lora = "model.lora.rank=2", "model.lora.targets=[q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]"
    run("grpo", *lora, "optimizer.lr=0.01")
    resumed = run("grpo", *lora, "optimizer.lr=0.01", "train.steps=3")
    toys.assert_same_run(resumed, run("grpo", *lora, "optimizer.lr=0.01", "train.steps=3", out="b"))
    assert resumed.metrics["sampler_gap"] < 1e-4 < abs(resumed.metrics["kl"])
    assert command("export", "runs/a", "out")[0] == 0
    base, merged = (load_file(f"{name}/model.safetensors") for name in ("model", "out"))
    moved = {name.split(".")[-2] for name in base if not base[name].equal(merged[name])}
    assert moved == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    theirs, ours = (
        peft.AutoPeftModelForCausalLM.from_pretrained("runs/a/policy"),
        AutoModelForCausalLM.from_pretrained("out"),
    )
    assert own_loss(theirs, ["The film"]) == pytest.approx(own_loss(ours, ["The film"]), rel=1e-5)
    assert run("sft", "model.name=runs/a/policy", *lora, out="c").step == 2


def test_a_teacher_may_know_more_tokens(run):
    expected = toys.lines(run("distill"))
    tokenizer = toys.make_tokenizer()
    tokenizer.add_tokens(["<one>", "<two>"])
    tokenizer.save_pretrained("teacher")
    assert toys.lines(run("distill", out="b")) == expected


def edit(path, change):
    Path(path).write_text(json.dumps(change(json.loads(Path(path).read_text()))))


OLDER_KEYS = {
    "gemma3_text": {
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "olmo3": {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 500},
}
STARTS = {
    "base": [],
    "lora": ["model.lora.rank=2", "model.add_tokens=[Review]"],
    "run": ["model.name=first/policy"],
    "copy": ["model.name=saved-anew"],
}
EACH_ONCE = [("olmo3", "base"), ("gpt_neox", "lora"), ("olmo3", "run"), ("gemma3_text", "copy")]


@pytest.mark.parametrize(
    ("family", "start"),
    [
        pytest.param(*case, marks=() if case in EACH_ONCE else pytest.mark.release)
        for case in itertools.product(OLDER_KEYS, STARTS)
    ],
)
def test_an_export_has_its_bases_own_keys_and_files(run, command, family, start):
    toys.save_model("model", family)
    edit(
        "model/config.json", lambda keys: {k: v for k, v in keys.items() if k != "rope_parameters"} | OLDER_KEYS[family]
    )
    edit("model/tokenizer_config.json", lambda keys: keys | {"tokenizer_class": "PreTrainedTokenizerFast"})
    if start in ("run", "copy"):
        run("sft", out="first")
        shutil.copytree("first/policy", "saved-anew")
    run("sft", *STARTS[start])
    assert command("export", "runs/a", "out", "--dtype=bf16")[0] == 0
    config, tokenizer = (json.loads(Path("out", name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert OLDER_KEYS[family].items() <= config.items() and config["torch_dtype"] == "bfloat16"
    assert ("rope_parameters" in config) == (start == "copy")
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert AutoConfig.from_pretrained("out").rope_parameters == AutoConfig.from_pretrained("model").rope_parameters
    assert (
        AutoTokenizer.from_pretrained("out").get_vocab() == AutoTokenizer.from_pretrained("runs/a/policy").get_vocab()
    )


def test_what_transformers_keeps_in_float32_is_not_rounded(run, command):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    model = toys.make_model("glm4_moe", **experts)
    model.model.layers[1].mlp.gate.e_score_correction_bias.uniform_(20, 21)
    model.save_pretrained("model")
    run("sft")
    assert command("export", "runs/a", "out", "--dtype=bf16")[0] == 0
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for name in ("out", "runs/a/policy")
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert load_file("out/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16


def test_the_modelfile_and_the_template_render_as_training_did(run, command):
    opening = "{{ strftime_now('%d %b %Y') }}{% if enable_thinking is not false %}Think.{% endif %}"
    Path("t.jinja").write_text(opening + TEMPLATES["chatml"])
    chat = "data.as_chat=true", "data.chat_template=t.jinja", "data.system=Be kind"
    stops = ("rollout.stop", ['"""\nSYSTEM other', "\x07", "."])
    run("grpo", *chat, "data.chat_template_kwargs={enable_thinking: no}", stops)
    status, said = command("export", "runs/a", "out")
    assert status == 0 and "OLLAMA_GO_TEMPLATE" in said and "OLLAMA_NEW_ENGINE" not in said
    modelfile = Path("out/Modelfile").read_text()
    assert 'SYSTEM """Be kind"""' in modelfile and 'stop """."""' in modelfile and "01 Jan 2025" in modelfile
    assert not any(text in modelfile for text in ("SYSTEM other", "\x07", "Think.", date.today().strftime("%d %b %Y")))
    render = AutoTokenizer.from_pretrained("out").apply_chat_template
    asked = [{"role": "user", "content": "Hi"}]
    assert "Think." not in render(asked, tokenize=False) and "Think." in render(
        asked, tokenize=False, enable_thinking=True
    )


def test_a_read_only_run_without_its_base_is_exported_as_files_that_can_be_written(run, command):
    run("sft")
    shutil.rmtree("model")
    paths = [Path("runs/a"), *Path("runs/a").rglob("*")]
    for path in paths:
        path.chmod(path.stat().st_mode & 0o555)
    try:
        assert command("export", "runs/a", "out", "--dtype=bf16")[0] == 0
    finally:
        for path in paths:
            path.chmod(path.stat().st_mode | stat.S_IWUSR)
    assert all(path.stat().st_mode & stat.S_IWUSR for path in [Path("out"), *Path("out").iterdir()])


@pytest.mark.parametrize(
    ("families", "least"),
    [
        pytest.param([*OLDER_KEYS, "llama", "gemma3", "gpt2"], 6, id="some"),
        pytest.param(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 101, id="all", marks=pytest.mark.release),
    ],
)
def test_the_older_keys_change_no_family_for_todays_reader(tmp_path, families, least):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    checked = 0
    for family in families:
        try:
            AutoConfig.for_model(family).save_pretrained(tmp_path)
            before = AutoConfig.from_pretrained(tmp_path).get_text_config()
        except Exception:  # a family that has no default config
            continue
        add_older_keys(tmp_path)
        after = AutoConfig.from_pretrained(tmp_path).get_text_config()
        assert getattr(after, "rope_parameters", None) == getattr(before, "rope_parameters", None), family
        checked += 1
    assert checked >= least
