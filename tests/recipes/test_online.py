"""PPO and GRPO against the papers' formulas, written out on the stock model."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import minirl
from minirl.recipe import Run
from tests import toys
from tests.recipes.observing import on_each_rollout
from tests.toys import lines, own_logprobs


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def gradient_norm(loss, parameters):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)]).norm().item()


@pytest.mark.parametrize(("mode", "whiten"), [("shared", False), ("separate", True)])
def test_a_ppo_step(train, toy, rollouts, mode, whiten):
    settings = [f"ppo.critic.mode={mode}", "ppo.kl_coef=0.3", "ppo.gamma=0.9", "ppo.lam=0.8", "ppo.value_coef=0.7"]
    settings += [f"ppo.whiten_rewards={whiten}", "optimizer.lr=0.01", "checkpoint.every=1"]
    run = train("ppo", *settings, "train.steps=3")
    start = run.output_dir / "checkpoints/step-000002"
    batch = rollouts[-1].batch
    scores = rollouts[-1].rewards
    policy, head = load(start / "policy"), load_file(start / "value/head.safetensors")
    critic = policy.model if mode == "shared" else transformers.AutoModel.from_pretrained(start / "value")
    weight, bias = head["weight"].requires_grad_(), head["bias"].requires_grad_()

    logps = own_logprobs(policy, batch, 0.8)[batch.mask]
    kl = (logps - own_logprobs(load(toy / "model"), batch, 0.8)[batch.mask]).detach()
    ends = batch.lengths.cumsum(0) - 1
    rewards = (-0.3 * kl).index_add(0, ends, scores)
    rewards = (rewards - rewards.mean()) / rewards.std() + rewards.mean() if whiten else rewards
    states = [critic(torch.tensor([e.prompt + e.completions[0]]))[0][0, len(e.prompt) - 1 : -1] for e in batch.examples]
    values = torch.cat(states) @ weight[0] + bias
    deltas = (rewards + 0.9 * values.roll(-1).index_fill(0, ends, 0) - values).detach()
    rows = deltas.split(batch.lengths.tolist())
    advantages = torch.stack([sum(0.72**k * d for k, d in enumerate(r[t:])) for r in rows for t in range(len(r))])
    white = (advantages - advantages.mean()) / advantages.std()
    loss = (-white * (logps - logps.detach()).exp() + 0.7 * 0.5 * (values - values.detach() - advantages) ** 2).mean()

    norm = gradient_norm(loss, list({*policy.parameters(), *critic.parameters(), weight, bias}))
    expected = {
        "loss": loss.item(),
        "grad_norm": norm,
        "kl": kl.sum().item() / len(batch),
        "reward": scores.mean().item(),
    }
    assert abs(expected["kl"]) > 0.1
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("normalize", ["token", "sequence"])
def test_a_grpo_step(train, toy, rollouts, normalize):
    run = train("grpo", f"grpo.normalize={normalize}", "optimizer.lr=0.01", "checkpoint.every=1")
    batch, rewards = rollouts[-1].batch, rollouts[-1].rewards.view(4, 3)
    policy = load(run.output_dir / "checkpoints/step-000001/policy")
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    logps = own_logprobs(policy, batch, 0.8)
    gap = own_logprobs(load(toy / "model"), batch, 0.8).detach() - logps
    losses = (logps - logps.detach()).exp() * (0.05 * (gap.exp() - gap - 1) - advantages) * batch.mask
    loss = losses.sum() / batch.mask.sum() if normalize == "token" else (losses.sum(1) / batch.lengths).mean()
    expected = loss.item(), gradient_norm(loss, list(policy.parameters()))
    assert (run.metrics["loss"], run.metrics["grad_norm"]) == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(("precision", "updates"), [("fp32", 2), ("bf16-mixed", 1), ("bf16-mixed", 2), ("bf16", 2)])
def test_the_ratio_is_1_until_the_policy_moves(train, precision, updates):
    settings = f"model.precision={precision}", f"ppo.epochs={updates}", "ppo.clip=0.001", "optimizer.lr=0"
    for line in lines(train("ppo", *settings)):
        assert (line["ratio"], line["clip_fraction"]) == (pytest.approx(1, abs=1e-5), 0)


def test_later_epochs_are_clipped(train):
    assert train("ppo", "ppo.epochs=3", "optimizer.lr=0.01").metrics["clip_fraction"] > 0.1


def test_the_kl_coefficient_adapts_towards_its_target(train):
    run = train("ppo", "train.steps=3", "ppo.kl_target=0.01", "ppo.kl_horizon=8", "optimizer.lr=0.01")
    first, second, third = lines(run)
    assert second["kl"] > 0.012
    assert [first["kl_coef"], second["kl_coef"], third["kl_coef"]] == pytest.approx([0.05, 0.045, 0.0495])


def test_the_critic_has_its_own_rate(train):
    weights = toys.weights(train("ppo", "train.steps=1", "ppo.critic.lr=0.25"))
    assert weights["value/head.safetensors:bias"].abs().item() == pytest.approx(0.25, rel=1e-3)


def test_penalties_and_every_end_token_of_the_model(train, tmp_path, rollouts):
    ends = list(range(100, 160))
    model = toys.save_model(tmp_path / "model", eos_token_id=ends)
    penalties = "rollout.missing_end_penalty=10", "rollout.min_length=3", "rollout.short_penalty=100"
    train("grpo", f"model.name={model}", "rollout.stop_token_ids=[]", "rewards.low.weight=0", *penalties)
    completions = [c for rollout in rollouts for example in rollout.batch.examples for c in example.completions]
    expected = [-10 * (c[-1] not in [*ends, 2]) - 100 * (len(c) < 3) for c in completions]
    assert torch.cat([rollout.rewards for rollout in rollouts]).tolist() == expected
    assert set(expected) == {0, -10, -100}


def test_the_models_generation_config_has_no_effect_and_is_saved_unchanged(train, tmp_path, capsys):
    path = toys.save_model(tmp_path / "model") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"top_k": 1, "repetition_penalty": 1.3}))
    run = train("ppo", f"model.name={path.parent}")
    toys.assert_same_run(run, train("ppo", out="plain"))
    assert json.loads((run.output_dir / "policy/generation_config.json").read_text()) == json.loads(path.read_text())
    assert "biases" not in capsys.readouterr().err
    train("ppo", "rollout.top_p=0.9", out="filtered")
    assert "biases the KL" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", toys.ONLINE)
def test_no_reference_is_held_without_a_kl_term(train, monkeypatch, recipe):
    monkeypatch.setattr(Run, "frozen_copy", lambda run, policy: pytest.fail("a reference was asked for"))
    assert "kl" not in train(recipe, f"{recipe}.kl_coef=0", "train.steps=1").metrics


@pytest.mark.parametrize("lora", [0, 4])
def test_sft_then_a_reward_model_then_ppo_through_their_folders(train, toy, rollouts, lora):
    common = f"model.lora.rank={lora}", "data.as_chat=true"
    tuned = train("sft", *common, out="sft").output_dir / "policy"
    judge = train("reward", *common, f"model.name={tuned}", f"data.eval_path={toy}/pairs.jsonl", out="rm")
    folder = judge.output_dir / "reward"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def score(prompt, reply):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        return model(torch.tensor([ids])).logits.item()

    chosen = [score(row["prompt"], row["chosen"]) for row in toys.pairs()]
    assert sum(chosen) / 10 == pytest.approx(judge.metrics["eval/rewards/chosen"], abs=1e-5)

    online = [f"model.name={tuned}", "rewards.low=null", f"rewards.rm.model={folder}"]
    run = train("ppo", *common, *online, "ppo.critic.mode=separate", f"ppo.critic.name={folder}", "train.steps=1")
    assert run.metrics["kl"] == pytest.approx(0, abs=1e-4)
    logged = [json.loads(line) for line in (run.output_dir / "samples.jsonl").read_text().splitlines()]
    expected = [score(sample["prompt"][0]["content"], sample["completion"]) for sample in logged]
    assert [sample["reward"] for sample in logged] == pytest.approx(expected, abs=1e-4)
    assert minirl.run(run.output_dir, ["train.steps=2"]).step == 2


@pytest.mark.parametrize("recipe", toys.ONLINE)
def test_the_samplers_gap_is_its_mean_distance_from_trainings_log_probs(train, monkeypatch, recipe):
    assert train(recipe, out="exact").metrics["sampler_gap"] < 1e-5

    def disturb(rollout):
        signs = (-1) ** torch.arange(rollout.logps.shape[1])
        rollout.logps.add_(0.25 * signs * rollout.batch.mask)

    on_each_rollout(monkeypatch, disturb)
    assert train(recipe, f"{recipe}.epochs=2").metrics["sampler_gap"] == pytest.approx(0.25, abs=1e-5)


def test_resampling_replaces_groups_whose_rewards_are_equal(train, tmp_path, rollouts):
    (tmp_path / "mine.py").write_text(
        "def f(completion_ids, hard): return [h or sum(ids) for ids, h in zip(completion_ids, hard)]"
    )
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{n}", "hard": n % 2} for n in range(12)])
    common = f"data.path={rows}", f"rewards.low.function={tmp_path}/mine.py:f", "data.shuffle=false"
    plain = lines(train("grpo", *common, "train.steps=1", out="plain"))[0]
    straight = train("grpo", *common, "grpo.resample=20", "train.steps=3", out="straight")
    first, before, after = lines(straight)[0], rollouts[0].batch.examples, rollouts[1].batch.examples
    assert (plain["equal_group_fraction"], first["equal_group_fraction"]) == (0.5, 0)
    assert after[::2] == before[::2]
    assert len({example.source for example in after}) == 4 and not any(e.columns["hard"] for e in after)
    discarded = first["resampled_groups"]  # each of them had a reward of 1, and counts in the mean
    assert first["reward"] == pytest.approx((4 * rollouts[1].rewards.mean().item() + discarded) / (4 + discarded))
    train("grpo", *common, "grpo.resample=20", "train.steps=1")
    toys.assert_same_run(straight, train("grpo", *common, "grpo.resample=20", "train.steps=3"))


def test_resampling_ends_when_every_groups_rewards_are_equal(train):
    metrics = train("grpo", "grpo.resample=5", "rewards.low.weight=0").metrics
    assert (metrics["resampled_groups"], metrics["equal_group_fraction"]) == (20, 1)


@pytest.mark.parametrize("settings", [["grpo.kl_coef=0"], ["grpo.epochs=2", "grpo.normalize=sequence"]])
def test_a_step_in_which_every_completion_is_masked_changes_nothing(train, toy, settings):
    all_cut = "rollout.max_new_tokens=2", "rollout.stop_token_ids=[]"
    run = train("grpo", "grpo.mask_truncated=true", *all_cut, *settings)
    for line in lines(run):
        assert (line["cut_fraction"], line["loss"], line["grad_norm"]) == (1, 0, 0)
        assert "skipped" not in line
    torch.testing.assert_close(load(run.output_dir / "policy").state_dict(), load(toy / "model").state_dict())


def test_in_a_group_ppo_counts_a_score_against_the_others_mean(train, rollouts):
    """Values start at 0, so each token's return is its completion's score."""
    run = train("ppo", "train.steps=1", "ppo.group_size=3", "ppo.kl_coef=0", "ppo.lam=1")
    scores, lengths = rollouts[0].rewards.view(4, 3), rollouts[0].batch.lengths
    returns = (scores - (scores.sum(1, keepdim=True) - scores) / 2).flatten().repeat_interleave(lengths)
    assert run.metrics["value_loss"] == pytest.approx(0.5 * returns.square().mean().item(), rel=1e-4)
    assert run.metrics["reward"] == pytest.approx(scores.mean().item())
