"""What goes in comes out as the same class with the same tensors, and adapters load on that class both ways."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minirl import InputError
from minirl.cli import main
from tests import toys

POPULAR = ["llama", "qwen3", "qwen3_5", "gemma3", "gemma4", "mistral3", "gpt_oss", "lfm2", "granitemoehybrid"]
POPULAR += ["olmo3", "smollm3"]
WHOLE = transformers.AutoModelForImageTextToText
BATCH = toys.random_batch()


def tensors(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def export(run, destination):
    assert main(["export", str(getattr(run, "output_dir", run)), str(destination)]) == 0
    return destination


def randomised(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **options)).eval()


def with_vision(settings, in_ci):
    """Return each image-text family with each of `settings`. Those not `in_ci` run before a release."""
    cases = [(family, *setting) for family in toys.WITH_VISION for setting in settings]
    assert set(in_ci) <= set(cases)
    return [pytest.param(*case, marks=() if case in in_ci else pytest.mark.release) for case in cases]


@pytest.mark.parametrize(
    "families",
    [
        # A tiny RecurrentGemma cannot make a cache, and peft loses some of Laguna's adapters.
        pytest.param(["qwen3_5", "recurrent_gemma", "laguna"], id="few"),
        pytest.param(POPULAR, id="popular", marks=pytest.mark.release),
    ],
)
@pytest.mark.slow
def test_families_pass_the_sweep(families):
    script = Path(__file__).parents[2] / "scripts/family_sweep.py"
    done = subprocess.run([sys.executable, script, *families], capture_output=True, text=True)
    assert f"trains: {len(families)}\n" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("family", "recipe", "rank"),
    with_vision([("ppo", 0), ("grpo", 2)], in_ci=[("gemma4", "ppo", 0), ("mistral3", "grpo", 2)]),
)
@pytest.mark.slow
def test_an_image_text_model_samples_and_keeps_its_image_part(family, recipe, rank, train, tmp_path):
    start = toys.save_model(tmp_path / "start", family)
    (start / "preprocessor_config.json").write_text('{"size": 8}')
    settings = [f"model.name={start}", f"model.lora.rank={rank}", "optimizer.weight_decay=0.1"]
    settings += ["ppo.critic.mode=separate", f"ppo.critic.name={start}"] * (recipe == "ppo")
    train(recipe, *settings, "train.steps=1")
    run = train(recipe, *settings)
    assert toys.lines(run)[0]["kl"] == pytest.approx(0, abs=1e-4)
    before, after = tensors(start), tensors(export(run, tmp_path / "out"))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert before.keys() == after.keys() and changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    assert all("language_model" in name or "lm_head" in name for name in tensors(run.output_dir / "policy") if rank)
    assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"size": 8}'


@pytest.mark.parametrize(("family", "rank"), with_vision([[0], [2]], in_ci=[("gemma3", 2), ("mistral3", 0)]))
@pytest.mark.slow
def test_an_image_text_model_becomes_a_reward_model_or_is_refused_at_check(family, rank, train, toy, tmp_path, capsys):
    settings = f"model.name={toys.save_model(tmp_path / 'start', family)}", f"model.lora.rank={rank}"
    (tmp_path / "reward.json").write_text(json.dumps(toys.config(toy, "reward", tmp_path / "run")))
    if status := main(["check", str(tmp_path / "reward.json"), *settings]):
        assert status == 2 and "classifier" in capsys.readouterr().err
        return
    judge = train("reward", *settings).output_dir / "reward"
    loading = transformers.AutoModelForSequenceClassification.from_pretrained(judge, output_loading_info=True)[1]
    assert not any(loading.values())
    assert train("grpo", f"rewards.judge.model={judge}", out="judged").step == 2


@pytest.mark.parametrize(("family",), [("llama",), *with_vision([()], in_ci=[("qwen3_5",)])])
@pytest.mark.slow
def test_peft_loads_an_adapter_on_the_right_class_by_itself(family, train, tmp_path):
    start = toys.save_model(tmp_path / "start", family)
    run = train("sft", f"model.name={start}", "model.lora.rank=2", "data.as_chat=true", "optimizer.lr=0.02")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(run.output_dir / "policy")
    kind = type(loaded.get_base_model())
    assert [kind.__name__] == json.loads((start / "config.json").read_text())["architectures"]
    merged = toys.own_logprobs(kind.from_pretrained(export(run, tmp_path / "out")), BATCH)
    torch.testing.assert_close(toys.own_logprobs(loaded, BATCH), merged, rtol=0, atol=1e-3)
    assert (merged - toys.own_logprobs(kind.from_pretrained(start), BATCH)).abs().max() > 0.1
    assert transformers.GenerationConfig.from_pretrained(run.output_dir / "policy").eos_token_id == [2, 3]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("kind", [WHOLE, transformers.AutoModelForCausalLM])
def test_an_adapter_from_peft_acts_whichever_class_it_was_made_on(kind, rank, load, train, tmp_path):
    theirs = randomised(
        kind.from_pretrained(toys.save_model(tmp_path / "start", "qwen3_5")), target_modules="all-linear"
    )
    theirs.save_pretrained(tmp_path / "adapter")
    ours = load(tmp_path / "adapter", rank=rank)
    torch.testing.assert_close(ours.logprobs(BATCH), toys.own_logprobs(theirs, BATCH), rtol=0, atol=1e-4)
    with theirs.disable_adapter():
        assert (ours.logprobs(BATCH) - toys.own_logprobs(theirs, BATCH)).abs().max() > 0.1
    assert not any("visual" in name for name in ours.named_parameters())
    if rank and kind is WHOLE:  # then it has adapters in the image part, which stay as they are
        run = train("sft", f"model.name={tmp_path}/adapter", f"model.lora.rank={rank}")
        before = tensors(tmp_path / "adapter")
        after = tensors(run.output_dir / "policy")
        assert any("visual" in name for name in before)
        assert len(before) == len(after)
        assert all(before[name].equal(after[name]) for name in before if "visual" in name)


def test_an_adapter_whose_tensors_match_nothing_is_refused(load, toy, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(toy / "model")
    randomised(model, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    path, weights = tmp_path / "adapter/adapter_model.safetensors", tensors(tmp_path / "adapter")
    for changed, cause in [
        (
            {name.replace("layers.1", "layers.7"): x for name, x in weights.items()},
            "2 tensors .* match nothing.*layers.7",
        ),
        ({name: x for name, x in weights.items() if "1.self_attn.q_proj.lora_B" not in name}, "lacks .*lora_B"),
    ]:
        save_file({name: x.clone() for name, x in changed.items()}, tmp_path / "new")
        (tmp_path / "new").replace(path)
        for rank in 0, 2:
            with pytest.raises(InputError, match=cause):
                load(tmp_path / "adapter", rank=rank)


def test_named_targets_stay_in_the_text_part(load, tmp_path):
    start = toys.save_model(tmp_path, "gemma3")
    names = load(start, rank=2, targets=["q_proj"]).named_parameters()
    assert len(names) == 4 and all("language_model" in name and "q_proj" in name for name in names)
    with pytest.raises(InputError, match="no layer named fc1 that text passes through"):
        load(start, rank=2, targets=["fc1"])


@pytest.mark.parametrize("rank", [0, 2])
def test_tensors_that_transformers_does_not_load_are_kept(rank, train, tmp_path):
    start = toys.save_model(tmp_path / "start", "qwen3_5")
    extra = {"mtp.fc.weight": torch.rand(3, 2), "makers_own.scale": torch.rand(2)}
    save_file({name: x.clone() for name, x in tensors(start).items()} | extra, start / "model.safetensors")
    train("sft", f"model.name={start}", f"model.lora.rank={rank}", "train.steps=1")
    after = tensors(export(train("sft", f"model.name={start}", f"model.lora.rank={rank}"), tmp_path / "out"))
    assert after.keys() == tensors(start).keys()
    assert all(after[name].equal(x) for name, x in extra.items())


@pytest.mark.parametrize(("recipe", "rank"), [("ppo", 0), ("dpo", 2), ("reward", 2)])
def test_overwriting_the_starting_model_during_a_run_changes_nothing(
    recipe, rank, train, toy, tmp_path, after_each_step
):
    start = shutil.copytree(toy / "model", tmp_path / "start")
    settings = f"model.name={start}", f"model.lora.rank={rank}"
    undisturbed = train(recipe, *settings, out="undisturbed")

    def overwrite():
        with (start / "model.safetensors").open("r+b") as file:
            size = file.seek(0, 2)
            file.seek(size // 4)
            file.write(bytes(size - size // 4))

    after_each_step(overwrite)
    toys.assert_same_run(train(recipe, *settings), undisturbed)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("bert", "is not a causal model"),
        ("t5", "is no causal language model"),
        ("blip", "does not run on text alone"),
        ("udop", "is an encoder-decoder model"),
    ],
)
def test_check_refuses_from_the_config_alone(family, cause, toy, tmp_path, capsys):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "start")
    (tmp_path / "sft.json").write_text(json.dumps(toys.config(toy, "sft", tmp_path / "run")))
    assert main(["check", str(tmp_path / "sft.json"), f"model.name={tmp_path}/start"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("family", ["mamba", "granitemoehybrid", "gpt_oss"])
def test_every_default_adapter_gets_a_gradient(family, load, tmp_path):
    policy = load(toys.save_model(tmp_path, family), rank=2)
    policy.logprobs(BATCH).sum().backward()
    adapters = {name: p for name, p in policy.named_parameters().items() if "lora_B" in name}
    assert adapters
    assert not [name for name, p in adapters.items() if p.grad is None]
