"""TRL's PPO is given the completions that we drew, and computes all else for itself."""

import pytest
import torch
import transformers
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

from tests.parity.oracle import PROMPTS, assert_close

BATCH, NEW, ROLLOUTS, TEMPERATURE = 8, 5, 4, 0.8


@pytest.mark.parametrize(
    ("seed", "settings", "options"),
    [
        (2, {"lam": 0.95}, {"lam": 0.95}),
        (
            0,
            {"epochs": 3, "clip": 0.1, "value_clip": 0.05, "gamma": 0.9, "lam": 0.8, "whiten_rewards": True},
            {"num_ppo_epochs": 3, "cliprange": 0.1, "cliprange_value": 0.05, "gamma": 0.9, "lam": 0.8}
            | {"whiten_rewards": True},
        ),
    ],
    ids=["one_update", "clipped"],
)
def test_curves(sides, sampled, monkeypatch, seed, settings, options):
    """The seeds are such that no completion ends early.

    After one that does, TRL gives the score to the padding, and trains a value there.
    """
    classifier = sides.model("reward")
    tokenizer = transformers.AutoTokenizer.from_pretrained(classifier, padding_side="left")
    prompts = tokenizer([row["prompt"] for row in PROMPTS])["input_ids"]

    def load(name, kind="AutoModelForSequenceClassification"):
        return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)

    judge = load(classifier)

    def score(prompts, completion_ids):
        """Score the sampled ids, as TRL does. A reward model of ours would render the text anew."""
        rows = zip(tokenizer(prompts)["input_ids"], completion_ids, strict=True)
        return [judge(torch.tensor([prompt + ids])).logits.item() for prompt, ids in rows]

    ours = sides.ours(
        "ppo",
        PROMPTS,
        {"kl_coef": 0.3, "value_coef": 0.7, "critic": {"mode": "separate", "name": classifier}} | settings,
        train={"steps": ROLLOUTS, "batch_size": BATCH, "micro_batch_tokens": 40},
        rollout={"max_new_tokens": NEW, "temperature": TEMPERATURE},
        seed=seed,
        rewards={"model": {"function": score}},
        optimizer={"lr": 1e-3, "args": {"eps": 1e-6}, "max_grad_norm": None},  # TRL's PPO does not clip
    )
    completions = [ids for rollout in sampled for ids in rollout]
    assert all(len(ids) == NEW and tokenizer.pad_token_id not in ids for ids in completions)

    def replay(model, queries, *_):
        sequences = torch.cat([queries, torch.tensor(sampled.pop(0))], 1)
        logits = ppo_trainer.forward(model, sequences, tokenizer.pad_token_id).logits
        return sequences, logits[:, queries.shape[1] - 1 : -1] / TEMPERATURE

    monkeypatch.setattr(ppo_trainer, "batch_generation", replay)
    parts = {"ref_model": load(sides.model("ppo"), "AutoModelForCausalLM")}
    parts |= {"reward_model": load(classifier), "value_model": load(classifier)}
    options = {"num_ppo_epochs": 1, "kl_coef": 0.3, "vf_coef": 0.7, "total_episodes": ROLLOUTS * BATCH} | options
    options |= {"response_length": NEW, "temperature": TEMPERATURE, "num_sample_generations": 0}
    options |= {"per_device_train_batch_size": BATCH}
    trainer = sides.trainer(
        "ppo", PPOTrainer, PPOConfig, [{"input_ids": ids} for ids in prompts], parts=parts, **options
    )
    trainer.dataloader = [tokenizer.pad({"input_ids": prompts}, return_tensors="pt")]  # it would shuffle them
    trainer.train()

    names = {"reward": "objective/scores", "kl": "objective/kl", "policy_loss": "loss/policy_avg"}
    names |= {"value_loss": "loss/value_avg", "clip_fraction": "policy/clipfrac_avg", "entropy": "policy/entropy_avg"}
    assert_close(
        {name: [line[name] for line in ours] for name in names},
        {name: [line[key] for line in trainer.state.log_history] for name, key in names.items()},
    )
    assert abs(ours[-1]["kl"]) > 0.05
    assert (ours[0]["clip_fraction"] > 0.05) == ("epochs" in settings)
