"""The gradients of PPO and GRPO against exact ones, and whether a reward reaches the token that earned it."""

import importlib
import itertools
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from minirl import InputError, config, ops
from minirl.cli.tune_worker import Trial
from minirl.train.setup import Setup
from tests import toys
from tests.recipes.observing import on_each_rollout


def gradient(value, logits):
    return torch.autograd.grad(value, logits, retain_graph=True)[0]


def random_logits(seed, count, *shape):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(*shape, dtype=torch.float64, generator=generator) for _ in range(count)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("moved", [0.0, 0.3])
def test_grpos_kl_term_has_the_gradient_of_the_kl_that_it_names(seed, moved):
    """Every token of a vocabulary of six is a row, weighted by its chance of being sampled."""
    logits, reference, change = random_logits(seed, 3, 6)
    logps = logits.requires_grad_().log_softmax(0)
    old = (logits + moved * change).detach().log_softmax(0)
    reference = reference.log_softmax(0)

    def expected_loss(kl):
        options = {"reference_logps": reference[:, None], "kl_coef": 1.0, "kl": kl}
        losses, _ = ops.grpo_loss(logps[:, None], old[:, None], torch.zeros(6), **options)
        return (old.exp() * losses[:, 0]).sum()

    reverse = (logps.exp() * (logps - reference)).sum()
    assert_close(expected_loss("reverse"), reverse)
    assert_close(gradient(expected_loss("reverse"), logits), gradient(reverse, logits))
    if not moved:
        forward = (reference.exp() * (reference - logps)).sum()
        assert_close(gradient(expected_loss("forward"), logits), gradient(forward, logits))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kept", [6, 4])
def test_importance_weights_give_one_tokens_exact_gradient(seed, kept):
    """Nothing can be learned of the reward of a token that is never sampled, so the exact sum leaves those out."""
    logits, noise, rewards = random_logits(seed, 3, 6)
    logps = logits.requires_grad_().log_softmax(0)
    rounded, tokens = (logits + 0.15 * noise).detach().topk(kept)
    drawn = rounded.log_softmax(0)
    exact = gradient((logps.exp() * rewards)[tokens].sum(), logits)
    terms = drawn.exp() * rewards[tokens] * logps[tokens]
    assert_close(gradient((ops.importance_weights(logps[tokens], drawn) * terms).sum(), logits), exact)
    assert (gradient(terms.sum(), logits) - exact).norm() > 0.01 * exact.norm()


def test_importance_weights_bring_a_whole_completions_gradient_closer():
    """All 64 completions of three tokens. Only the product of a completion's weights would leave no error."""
    completions = torch.tensor(list(itertools.product(range(4), repeat=3)))
    states = torch.stack(
        [0 * completions[:, 0], 1 + completions[:, 0], 5 + 4 * completions[:, 0] + completions[:, 1]], 1
    )
    errors = []
    for seed in range(50):
        logits, noise, scores = random_logits(seed, 3, 21, 4)
        logps = logits.requires_grad_().log_softmax(1)[states, completions]
        drawn = (logits + 0.15 * noise).detach().log_softmax(1)[states, completions]
        rewards = scores[states, completions].sum(1)
        exact = gradient((logps.sum(1).exp() * rewards).sum(), logits)
        chances = drawn.sum(1).exp()
        terms = (chances * (rewards - chances @ rewards))[:, None] * logps
        weights = ops.importance_weights(logps, drawn)
        assert_close(gradient((weights.prod(1, keepdim=True) * terms).sum(), logits), exact)
        estimates = gradient(terms.sum(), logits), gradient((weights * terms).sum(), logits)
        errors.append([(estimate - exact).norm() / exact.norm() for estimate in estimates])
    plain, corrected = torch.tensor(errors).mean(0)
    assert corrected < plain


def test_a_weight_is_capped_and_has_no_gradient():
    weights = ops.importance_weights(torch.zeros(2, requires_grad=True), torch.tensor([-1000.0, 1.0]))
    assert_close(weights, torch.tensor([2, 1 / torch.e]))
    assert not weights.requires_grad


def kept_mass(model, batch, top_k, top_p):
    """By transformers' own filters."""
    rows = []
    for example in batch.examples:
        for completion in example.completions:
            logits = model(torch.tensor([example.prompt + completion])).logits[0, len(example.prompt) - 1 : -1] / 0.8
            kept = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k)(None, logits))
            rows.append((logits.softmax(1) * kept.isfinite()).sum(1))
    return torch.cat(rows).detach()


@pytest.mark.parametrize(
    ("recipe", "top_k", "top_p", "correction"),
    [("ppo", 20, 1.0, "auto"), ("grpo", 50, 0.7, "auto"), ("grpo", 20, 1.0, "none")],
)
def test_a_step_weights_each_token_by_the_mass_that_the_filters_kept(
    train, toy, rollouts, recipe, top_k, top_p, correction
):
    settings = [f"rollout.top_k={top_k}", f"rollout.top_p={top_p}", f"rollout.correction={correction}"]
    settings += [f"{recipe}.kl_coef=0", f"{recipe}.group_size=2", "train.steps=1"]
    settings += (
        ["ppo.whiten_advantages=false", "ppo.value_coef=0"] if recipe == "ppo" else ["grpo.advantage=leave_one_out"]
    )
    run = train(recipe, *settings)
    batch, pairs = rollouts[0].batch, rollouts[0].rewards.view(-1, 2)
    advantages = (pairs - pairs.flip(1)).flatten().repeat_interleave(batch.lengths)
    model = transformers.AutoModelForCausalLM.from_pretrained(toy / "model")
    weights = kept_mass(model, batch, top_k, top_p) if correction == "auto" else 1
    loss = -(weights * advantages * toys.own_logprobs(model, batch, 0.8)[batch.mask]).mean()
    norm = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))]).norm()
    assert run.metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("recipe", toys.ONLINE)
def test_in_half_precision_a_token_that_the_sampler_favoured_counts_less(train, monkeypatch, recipe):
    settings = ["model.precision=bf16-mixed", f"{recipe}.kl_coef=0", "train.steps=1"]
    if recipe == "ppo":
        settings.append("ppo.value_coef=0")
    on_each_rollout(monkeypatch, lambda rollout: rollout.logps.add_(rollout.batch.mask))
    plain = train(recipe, *settings, "rollout.correction=none", out="plain").metrics["grad_norm"]
    assert train(recipe, *settings).metrics["grad_norm"] == pytest.approx(plain / torch.e, rel=0.05)


def test_by_default_ppo_gives_a_token_the_whole_score_and_the_nearby_kl(train, toy, rollouts):
    """The critic stays at 0, so a token's return shows in the value loss."""
    settings = ["ppo.kl_coef=0.3", "ppo.critic.lr=0", "optimizer.lr=0.01", "rollout.max_new_tokens=40"]
    run = train("ppo", *settings, "rollout.stop_token_ids=[]")
    batch = rollouts[-1].batch
    scores = rollouts[-1].rewards
    reference = transformers.AutoModelForCausalLM.from_pretrained(toy / "model")
    kl = rollouts[-1].logps - toys.own_logprobs(reference, batch, 0.8)
    returns = [
        score - 0.3 * sum(0.95**ahead * each for ahead, each in enumerate(row[start:length]))
        for score, row, length in zip(scores, kl, batch.lengths, strict=True)
        for start in range(length)
    ]
    assert run.metrics["value_loss"] == pytest.approx(0.5 * torch.stack(returns).square().mean().item(), rel=1e-4)


@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_only_the_critic_learns_while_it_warms_up(train, toy, mode):
    settings = f"ppo.critic.mode={mode}", "ppo.critic.warmup_steps=2", "optimizer.weight_decay=0.1"
    start = transformers.AutoModelForCausalLM.from_pretrained(toy / "model").state_dict()
    warm = train("ppo", *settings)
    policy = transformers.AutoModelForCausalLM.from_pretrained(warm.output_dir / "policy")
    assert_close(policy.state_dict(), start, rtol=0, atol=0)
    assert toys.weights(warm)["value/head.safetensors:weight"].all()
    resumed = train("ppo", *settings, "train.steps=4")
    assert resumed.metrics["kl"] != pytest.approx(0, abs=1e-3)
    toys.assert_same_run(resumed, train("ppo", *settings, "train.steps=4", out="straight"))


def test_patience_cannot_be_spent_on_the_warm_up(train):
    with pytest.raises(InputError, match=r"eval\.patience would run out"):
        train("ppo", "ppo.critic.warmup_steps=4", "eval.every=2", "eval.best=eval/reward", "eval.patience=1")


def test_tune_tries_the_update_that_follows_the_warm_up(toy, tmp_path):
    job = config.load(toys.config(toy, "ppo", tmp_path / "run"), ["ppo.critic.warmup_steps=3", "train.steps=5"])
    trainer = Trial(Setup(job), 512, tmp_path).trainer
    assert len(trainer.optimizer.inner.state) == len(trainer.optimizer.parameters)


def test_cispo_has_a_cut_of_its_own(train):
    def cut_share(*settings):
        common = "grpo.loss=cispo", "grpo.epochs=2", "optimizer.lr=0.01", "train.steps=1"
        return train("grpo", *common, *settings, out=f"run{settings}").metrics["clip_fraction"]

    assert cut_share() == cut_share("grpo.clip_high=4") < cut_share("grpo.clip_high=null")


@pytest.mark.slow
@pytest.mark.release
def test_ppo_learns_a_first_token_from_a_reward_after_the_48th(monkeypatch):
    """The reward starts at 0.25, and stays near there with `ppo.lam=0.95`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/bench")
    credit = importlib.import_module("credit")
    assert credit.measure("48", ["ppo"], seed=0)["reward"] > 0.55
