"""Each memory setting leaves the result as it was, or still learns, and resumes exactly."""

import json
import math
import weakref
from itertools import product

import pytest
import torch
import transformers

from minirl import InputError, seeds
from minirl.cli import main
from minirl.engine.generator import generate_all
from minirl.engine.sampling import SamplingParams, uniforms
from minirl.runtime import Runtime
from minirl.train.trainer import Trainer
from tests import toys
from tests.toys import assert_same_curve, assert_same_run, lines
from tests.train.cases import for_release

LORA = ["model.lora.rank=4", "optimizer.lr=1e-2"]
LOSSY = {
    "bf16-mixed": ["model.precision=bf16-mixed"],
    "bf16": ["model.precision=bf16"],
    "fp16-mixed": ["model.precision=fp16-mixed"],
    "fp16-lora": [*LORA, "model.precision=fp16-mixed"],
    "frozen": [*LORA, "model.frozen_precision=bf16"],
    "qlora": [*LORA, "model.quantize=nf4"],
    "qlora-bf16": [*LORA, "model.quantize=nf4", "model.precision=bf16", "model.activation_checkpointing=true"],
    "8bit": ["optimizer.name=adamw_8bit"],
    "8bit-mixed": ["optimizer.name=adamw_8bit", "model.precision=bf16-mixed"],
    "paged-8bit-bf16": ["optimizer.name=paged_adamw_8bit", "model.precision=bf16"],
    "by-path": ["optimizer.name=torch.optim.Adafactor", "optimizer.lr=1e-2", "model.precision=bf16"],
    "in-backward-bf16": ["optimizer.in_backward=true", "optimizer.max_grad_norm=null", "model.precision=bf16"],
}
# Between them, these have every lossy setting.
COMBINED = ["fp16-lora", "frozen", "qlora-bf16", "paged-8bit-bf16", "by-path", "in-backward-bf16", "8bit-mixed"]


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("setting", [*COMBINED, *for_release(*(name for name in LOSSY if name not in COMBINED))])
def test_a_lossy_setting_still_learns_and_resumes_exactly(train, setting):
    straight = train("dpo", *LOSSY[setting], "train.steps=9", out="straight")
    assert lines(straight)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert straight.metrics["loss"] < 0.55
    train("dpo", *LOSSY[setting], "train.steps=4")
    assert_same_run(train("dpo", *LOSSY[setting], "train.steps=9"), straight)


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize(
    ("recipe", "setting"),
    [
        ("ppo", "model.activation_checkpointing=true"),
        ("dpo", "optimizer.in_backward=true"),
        ("dpo", "optimizer.name=paged_adamw"),
        *for_release(
            ("dpo", "model.activation_checkpointing=true"),
            ("ppo", "optimizer.in_backward=true"),
            ("ppo", "optimizer.name=paged_adamw"),
        ),
    ],
)
def test_a_lossless_setting_changes_nothing_and_resumes_exactly(train, tmp_path, recipe, setting):
    model = toys.save_model(tmp_path / "model", "gpt2")  # with dropout, and its head tied to its embedding
    common = f"model.name={model}", "optimizer.max_grad_norm=null", "train.steps=3"
    straight = train(recipe, *common, setting, out="straight")
    assert_same_curve(straight, train(recipe, *common, out="plain"))
    train(recipe, *common, setting, "train.steps=1")
    assert_same_run(train(recipe, *common, setting), straight)


@pytest.mark.parametrize(
    ("recipe", "quantize"),
    [
        ("ppo", "nf4"),
        ("reward", "none"),
        *for_release(("ppo", "none"), ("reward", "nf4")),
        *for_release(*product(["sft", "dpo", "kto", "bco", "grpo", "distill"], ["none", "nf4"])),
    ],
)
def test_lora_resumes_exactly_from_adapters_alone(train, recipe, quantize):
    common = [*LORA, f"model.quantize={quantize}", *["ppo.critic.mode=separate"] * (recipe == "ppo")]
    train(recipe, *common)
    resumed = train(recipe, *common, "train.steps=3")
    assert_same_run(resumed, train(recipe, *common, "train.steps=3", out="straight"))
    names = {path.name for path in (resumed.output_dir / "checkpoints").rglob("*.safetensors")}
    assert names - {"head.safetensors"} == {"adapter_model.safetensors"}
    assert all(line["grad_norm"] > 0 for line in lines(resumed))


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_one_copy_of_the_base_serves_policy_reference_and_critic(assemble, quantize):
    recipe = assemble("ppo", *LORA, "ppo.critic.mode=separate", f"model.quantize={quantize}").recipe
    policy, reference, critic = (
        {name: p.data_ptr() for name, p in network.model.named_parameters()}
        for network in (recipe.policy, recipe.reference, recipe.critic)
    )
    for other in reference, critic:
        assert {name: place == other[name] for name, place in policy.items()} == {n: "lora_" not in n for n in policy}


def test_a_run_starts_from_an_adapter_which_its_reference_includes(train, toy):
    held_out = f"data.eval_path={toy}/pairs.jsonl"
    first = train("sft", *LORA, held_out, "train.steps=5", out="first")
    start = f"model.name={first.output_dir}/policy"
    for rank in 4, 0:
        common = start, f"model.lora.rank={rank}"
        again = lines(train("sft", *common, held_out, out=f"sft{rank}"), evaluations=True)[0]
        assert again["eval/loss"] == pytest.approx(first.metrics["eval/loss"], abs=1e-5)
        assert lines(train("dpo", *common, out=f"dpo{rank}"))[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
        before, after = lines(train("ppo", *common, out=f"ppo{rank}"))
        assert abs(before["kl"]) < 1e-4 < abs(after["kl"])
    with pytest.raises(InputError, match="is an adapter with rank 4"):
        train("sft", start, "model.lora.rank=8")


@pytest.mark.parametrize(("target", "message"), [("lm_head", "take no adapters"), ("q_prj", "no layer named q_prj")])
def test_a_target_that_would_get_no_gradient_is_refused(train, target, message):
    with pytest.raises(InputError, match=message):
        train("sft", *LORA, f"model.lora.targets=[v_proj, {target}]")


def test_export_merges_the_adapters(train, toy, tmp_path):
    run = train("sft", *LORA)
    assert main(["export", str(run.output_dir), str(tmp_path / "out")]) == 0
    assert not list((tmp_path / "out").glob("adapter*"))
    folders = tmp_path / "out", run.output_dir / "policy", toy / "model"
    merged, adapted, base = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[5, 6, 7]])).logits
        for folder in folders
    )
    torch.testing.assert_close(merged, adapted, rtol=0, atol=1e-5)
    assert (merged - base).abs().max() > 0.01
    assert main(["export", str(run.output_dir), str(tmp_path / "out")]) == 2


def test_activation_checkpointing_takes_effect(assemble):
    def saved(*overrides):
        policy, sizes = assemble("sft", *overrides).recipe.policy, []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            policy.logprobs(toys.random_batch(0, [2] * 20))
        return sum(sizes)

    assert saved("model.activation_checkpointing=true") < saved() / 4


def test_frozen_models_are_held_in_bf16(assemble, train):
    recipe = assemble("ppo", "model.frozen_precision=bf16").recipe
    assert (recipe.policy.model.dtype, recipe.reference.model.dtype) == (torch.float32, torch.bfloat16)
    assert recipe.reference.model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert abs(lines(train("ppo", "model.frozen_precision=bf16"))[0]["kl"]) < 0.2


def test_auto_never_picks_bf16_on_a_cpu_and_runs_do_not_share_a_precision():
    for asked, given in ("bf16-mixed", True), ("auto", False), ("bf16-mixed", True):
        with Runtime("cpu", asked).autocast():
            assert torch.is_autocast_enabled("cpu") == given


def test_the_profiler_names_the_phases(train):
    folder = train("ppo", "train.steps=3", "profile.steps=1").output_dir / "profile"
    assert sorted(path.name for path in folder.iterdir()) == ["step-000002.json", "step-000002.txt"]
    names = {event.get("name") for event in json.loads((folder / "step-000002.json").read_text())["traceEvents"]}
    assert {"minirl/rollout", "minirl/reward", "minirl/score", "minirl/update"} <= names


@pytest.mark.parametrize("family", ["qwen3_moe", *for_release("gpt2", "gpt_oss", "lfm2")])
def test_lora_on_other_families_leaves_routers_alone_and_resumes(train, tmp_path, family):
    common = [*LORA, f"model.name={toys.save_model(tmp_path / 'model', family)}", "model.precision=bf16-mixed"]
    train("ppo", *common, "train.steps=1")
    resumed = train("ppo", *common)
    assert_same_run(resumed, train("ppo", *common, out="straight"))
    assert not [name for name in toys.weights(resumed) if ".gate." in name or "router" in name]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_model_taught_a_chat_template_stops_at_its_terminator(train, tmp_path, rank):
    run = train("sft", "data.as_chat=true", f"model.lora.rank={rank}")
    assert main(["export", str(run.output_dir), str(tmp_path / "out")]) == 0
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 3]


# phi is packed, and lfm2 is padded and has a cache of its own.
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        *product(["phi"], ["bf16", "fp16-mixed"]),
        *product(["lfm2"], ["bf16-mixed", "frozen"]),
        *for_release(*product(["phi"], ["bf16-mixed", "frozen"]), *product(["lfm2"], ["bf16", "fp16-mixed"])),
    ],
)
def test_large_logits_keep_their_log_probs_in_half_precision(assemble, tmp_path, capsys, family, setting):
    folder = toys.save_model(tmp_path / "offset", family)
    policy = assemble("sft", f"model.name={folder}", *LOSSY[setting]).recipe.policy
    head, batch = policy.model.get_output_embeddings(), toys.random_batch()
    prompts = [example.prompt for example in batch.examples]

    def results(offset):
        head.bias = torch.nn.Parameter(head.weight.new_full((len(head.weight),), offset))  # it changes no probability
        samples = generate_all(toys.engine(policy, 4), prompts, SamplingParams(5), uniforms(4, 5, seeds.generator(0)))
        return policy.logprobs(batch), [sample.scores[:, 0] for sample in samples]

    torch.testing.assert_close(results(1000), results(0), rtol=0, atol=3e-4)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("offset", "setting", "warns"), [(1000, "bf16", True), (50, "bf16", False), (1000, "", False)])
def test_large_logits_from_a_models_own_head_get_a_warning(assemble, tmp_path, capsys, offset, setting, warns):
    folder = toys.save_model(tmp_path / "offset", "bert", is_decoder=True, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.nn.init.constant_(model.get_output_embeddings().bias, offset)
    model.save_pretrained(folder)
    assemble("sft", f"model.name={folder}", *LOSSY.get(setting, []))
    assert ("rounds too coarsely" in capsys.readouterr().err) == warns


def test_generate_loads_a_qlora_run(train, capsys):
    assert main(["generate", str(train("sft", *LOSSY["qlora"]).output_dir), "Hello", "--max-new-tokens=2"]) == 0
    assert "after" in capsys.readouterr().out


def test_a_finished_run_has_let_go_of_its_weights(train, monkeypatch):
    models = []
    step = Trainer.step

    def watched(trainer):
        recipe = trainer.recipe
        models.extend(weakref.ref(policy.model.get_input_embeddings()) for policy in (recipe.policy, recipe.reference))
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", watched)
    train("ppo", "train.steps=1")
    assert [model() for model in models] == [None, None]
