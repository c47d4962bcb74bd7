import math

import pytest
import torch
import trl

from minirl import ops
from tests.parity.oracle import BATCH, PROMPTS, STOPS, assert_close, assert_same_curves, replaying

GROUP, ROLLOUTS = 3, 4
SAMPLING = {"num_generations": GROUP, "per_device_train_batch_size": BATCH * GROUP, "shuffle_dataset": False}


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]


# Our settings, and TRL's options for the same.
CASES = {
    "token": ({}, {}),
    "sequence": ({"normalize": "sequence", "advantage": "mean"}, {"loss_type": "grpo", "scale_rewards": "none"}),
    "asymmetric_clip": (
        {"epochs": 2, "clip": 0.1, "clip_high": 0.28},
        {"num_iterations": 2, "epsilon": 0.1, "epsilon_high": 0.28},
    ),
    "kl": ({"kl_coef": 0.5}, {"beta": 0.5, "use_bias_correction_kl": True}),
    "forward_kl": ({"kl_coef": 0.5, "kl": "forward"}, {"beta": 0.5, "use_bias_correction_kl": False}),
    "dr_grpo": (
        {"normalize": "constant", "advantage": "batch_normalized"},
        {"loss_type": "dr_grpo", "scale_rewards": "batch", "max_completion_length": 8},
    ),
    "cispo": (
        {"epochs": 2, "loss": "cispo", "clip_high": 0.1},
        {"num_iterations": 2, "loss_type": "cispo", "epsilon_high": 1.1},  # TRL's is the limit itself
    ),
    "gspo": (
        {"epochs": 2, "ratio": "sequence", "normalize": "sequence", "clip": 0.05},
        {"num_iterations": 2, "importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.05},
    ),
    "masked": ({"mask_truncated": True}, {"mask_truncated_completions": True}),
    "masked_sequence": (
        {"mask_truncated": True, "normalize": "sequence"},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
    ),
}
# The other cases, or the formulas in tests/recipes, cover the settings of these.
BEFORE_A_RELEASE = "token", "sequence", "kl", "masked"


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.release) if case in BEFORE_A_RELEASE else case for case in CASES]
)
def test_curves(sides, sampled, case):
    settings, options = CASES[case]
    rollouts, epochs = sampled, settings.get("epochs", 1)
    ours = sides.ours(
        "grpo",
        PROMPTS,
        {"group_size": GROUP} | settings,
        train={"steps": ROLLOUTS, "batch_size": BATCH, "micro_batch_tokens": 100},
        rollout={"max_new_tokens": 8, "temperature": 0.8, "stop_token_ids": STOPS},
        rewards={"mean_id": {"function": f"{__name__}:mean_id"}},
    )
    assert len(set(map(len, rollouts[0]))) > 2  # or tokens and sequences would weigh the same
    assert (ours[0]["clip_fraction"] > 0.05) == (epochs > 1)

    options = SAMPLING | options | {"temperature": 0.8, "max_steps": ROLLOUTS * epochs}
    trainer = replaying(trl.GRPOTrainer, rollouts)
    updates = sides.theirs("grpo", trainer, trl.GRPOConfig, PROMPTS, parts={"reward_funcs": mean_id}, **options)
    names = {"loss": "loss", "grad_norm": "grad_norm", "entropy": "entropy", "clip_fraction": "clip_ratio/region_mean"}
    if {"loss", "ratio"} & set(settings):  # TRL counts CISPO's cuts only under a positive advantage, and GSPO's by row
        del names["clip_fraction"]
    theirs = [  # we log the mean of a rollout's updates
        {name: sum(line[key] for line in updates[start : start + epochs]) / epochs for name, key in names.items()}
        for start in range(0, len(updates), epochs)
    ]
    assert_same_curves(ours, theirs, *list(names)[2:])


@pytest.mark.parametrize(
    ("method", "trainer", "config", "options"),
    [
        ("normalized", trl.GRPOTrainer, trl.GRPOConfig, {}),
        ("batch_normalized", trl.GRPOTrainer, trl.GRPOConfig, {"scale_rewards": "batch"}),
        ("mean", trl.GRPOTrainer, trl.GRPOConfig, {"scale_rewards": "none"}),
        ("leave_one_out", trl.RLOOTrainer, trl.RLOOConfig, {"beta": 0.0}),
    ],
    ids=["normalized", "batch_normalized", "mean", "leave_one_out"],
)
def test_advantages(sides, method, trainer, config, options):
    """An ordinary group, an equal one, one with a tiny spread, and one with a reward that declined."""
    rewards = torch.tensor([[0.5, -1.0, 3.0], [2.0, 2.0, 2.0], [0.0, 1e-4, 0.0], [1.0, math.nan, 0.25]])
    parts = {"reward_funcs": lambda **_: [None if math.isnan(r) else r for r in rewards.flatten().tolist()]}
    trainer = replaying(trainer, [[[10, 11]] * rewards.numel()])
    trainer = sides.trainer("grpo", trainer, config, PROMPTS, parts=parts, **SAMPLING, **options)
    trainer.model.train()
    theirs = trainer._generate_and_score_completions([row for row in PROMPTS[:BATCH] for _ in range(GROUP)])
    assert_close(ops.group_advantages(rewards, method=method).flatten(), theirs["advantages"])
