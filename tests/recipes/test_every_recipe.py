"""What holds for all recipes, because they share one loop and one learner."""

import math
import shutil
from itertools import product

import pytest
import torch
import transformers

from minirl.recipe import Batch, Example
from tests import toys
from tests.toys import RECIPES, assert_same_curve, assert_same_run, lines

# The settings that give a recipe the most state to lose.
BUSY = {
    "ppo": ["ppo.epochs=2", "ppo.minibatches=2", "ppo.kl_target=0.1", "ppo.kl_horizon=8", "ppo.whiten_rewards=true"],
    "grpo": ["grpo.epochs=2", "grpo.minibatches=2"],
    "distill": ["distill.beta=0.3"],
    "dpo": ["dpo.loss={sigmoid: 1, sft: 0.5}", "dpo.ld_alpha=0.5"],
}


def sweep(cases, in_ci):
    """Return the tuples `cases` as parameters, of which only those `in_ci` run before every merge."""
    assert set(in_ci) <= set(cases)
    return [pytest.param(*case, marks=() if case in in_ci else pytest.mark.release) for case in cases]


# A micro-batch of 1 token holds one row or completion, and one of 60 holds a few.
SPLITS = [("sft", 1), ("dpo", 1), ("kto", 1), ("grpo", 1), ("bco", 60), ("reward", 60), ("ppo", 60), ("distill", 60)]


@pytest.mark.parametrize(("recipe", "tokens"), sweep(list(product(RECIPES, [1, 60])), SPLITS))
def test_micro_batch_size_changes_nothing(train, recipe, tokens):
    common = ["train.steps=4", "data.eval_fraction=0.3", *BUSY.get(recipe, [])]
    whole = train(recipe, *common, "train.micro_batch_tokens=10000", out="whole")
    split = train(recipe, *common, f"train.micro_batch_tokens={tokens}", out="split")
    assert_same_curve(whole, split)
    assert_same_curve(whole, split, evaluations=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_resume_in_the_second_epoch_is_exact_even_without_the_cache(train, recipe, fresh_cache):
    middle = 7 if recipe in ("kto", "bco") else 4
    common = ["train.micro_batch_tokens=60", "optimizer.warmup_steps=2", *BUSY.get(recipe, [])]
    straight = train(recipe, *common, f"train.steps={middle + 2}", out="straight")
    shutil.rmtree(fresh_cache)
    train(recipe, *common, f"train.steps={middle}")
    shutil.rmtree(fresh_cache)
    resumed = train(recipe, *common, f"train.steps={middle + 2}")
    assert_same_run(straight, resumed)
    states = (run.output_dir / f"checkpoints/step-{middle + 2:06d}/optimizer/state.pt" for run in (straight, resumed))
    torch.testing.assert_close(*(torch.load(path) for path in states), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        ("dpo", "loss", math.log(2)),
        ("bco", "loss", math.log(2)),
        ("kto", "loss", 0.5),
        ("ppo", "kl", 0),
        ("grpo", "kl", 0),
    ],
)
def test_the_first_step_starts_at_the_reference(train, recipe, name, value, fresh_cache):
    runs = ["cold"] if recipe in toys.ONLINE else ["cold", "warm"]  # only the others have a cache
    for out in runs:
        assert lines(train(recipe, "train.steps=1", out=out))[0][name] == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_learns_and_leaves_a_model_that_transformers_loads(train, toy, recipe):
    steps = ["train.steps=12"]
    if recipe in toys.SAMPLING:
        steps = ["train.steps=20", "train.batch_size=10", "optimizer.lr=1e-2"]
    run = train(recipe, *steps, f"data.eval_path={toy}/pairs.jsonl")
    first, last = lines(run, evaluations=True)
    if recipe in toys.ONLINE:
        assert last["eval/reward"] > first["eval/reward"] + 0.2
    else:
        assert last["eval/loss"] < 0.85 * first["eval/loss"]
    assert (first["step"], last["step"]) == (0, run.step)
    assert {"loss", "lr", "grad_norm", "step_seconds", "tokens_per_second", "peak_memory_gb"} < set(run.metrics)
    kind = transformers.AutoModelForSequenceClassification if recipe == "reward" else transformers.AutoModelForCausalLM
    folder = run.output_dir / ("reward" if recipe == "reward" else "policy")
    assert not any(kind.from_pretrained(folder, output_loading_info=True)[1].values())
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert f"`{recipe}`" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("recipe", "family"),
    sweep(list(product(["ppo", "dpo"], ["mamba", "gpt2", "qwen3_moe", "opt"])), [("ppo", "opt"), ("dpo", "mamba")]),
)
@pytest.mark.slow
def test_other_families_train_and_resume(train, tmp_path, recipe, family):
    common = [f"model.name={toys.save_model(tmp_path / 'model', family)}"]
    if recipe == "ppo":
        common.append("ppo.critic.mode=separate")
    train(recipe, *common, "train.steps=1")
    assert_same_run(train(recipe, *common), train(recipe, *common, out="straight"))


@pytest.mark.parametrize("recipe", ["dpo", "kto", "bco", "reward"])
def test_accuracy_is_the_share_of_rows_on_the_right_side(train, toy, tmp_path, recipe):
    """Two held-out pairs are turned round, so that the share is not 1."""
    rows = toys.pairs(7)
    rows[:2] = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[:2]]
    run = train(recipe, "train.steps=6", f"data.eval_path={toys.write_rows(tmp_path / 'eval.jsonl', rows)}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy / "model")
    prompts = [tokenizer.encode(row["prompt"]) for row in rows]
    replies = [[[*tokenizer.encode(row[side]), 2] for side in ("chosen", "rejected")] for row in rows]
    batch = Batch(list(map(Example, prompts, replies)))
    if recipe == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(run.output_dir / "reward")
        rewards = torch.cat([model(torch.tensor([e.prompt + c])).logits for e in batch.examples for c in e.completions])
    else:
        models = map(transformers.AutoModelForCausalLM.from_pretrained, (run.output_dir / "policy", toy / "model"))
        rewards = torch.sub(*(toys.own_logprobs(model, batch).sum(1) for model in models))
    chosen, rejected = rewards.view(-1, 2).T
    if recipe in ("kto", "bco"):
        threshold = run.metrics["eval/kl"] if recipe == "kto" else run.metrics["eval/baseline"] / 0.1
        right = torch.cat([chosen > threshold, rejected <= threshold])
    else:
        right = chosen > rejected
    assert 0.5 < run.metrics["eval/rewards/accuracies"] == pytest.approx(right.float().mean().item())
    assert not right.all()


def test_functional_dropout_is_off_and_stays_in_the_saved_config(train, tmp_path):
    model = toys.save_model(tmp_path / "model", attention_dropout=0.5)
    run = train("dpo", f"model.name={model}", "model.activation_checkpointing=true")
    assert lines(run)[0]["rewards/margins"] == pytest.approx(0, abs=1e-6)
    assert transformers.AutoConfig.from_pretrained(run.output_dir / "policy").attention_dropout == 0.5


def test_rwkv_does_not_rescale_the_weights_that_are_saved(train, tmp_path):
    model = toys.save_model(tmp_path / "policy", "rwkv", rescale_every=1, attention_hidden_size=32)
    run = train("sft", f"model.name={model}", "optimizer.lr=0")
    torch.testing.assert_close(toys.weights(run), toys.weights(tmp_path), rtol=0, atol=0)
