"""Pure tensor functions. They import only torch, and are usable without the rest of minirl."""

from minirl.ops.advantages import gae, group_advantages, shorten_horizon
from minirl.ops.divergence import linear_jsd
from minirl.ops.logprobs import linear_logprobs, selective_log_softmax
from minirl.ops.losses import (
    bco_loss,
    grpo_loss,
    importance_weights,
    kto_loss,
    ppo_policy_loss,
    ppo_value_loss,
    reward_loss,
)
from minirl.ops.masks import masked_mean, masked_var, masked_whiten, shift_padding_left, split_by_label
from minirl.ops.preference import DPO_LOSSES, dpo_loss

__all__ = [
    "DPO_LOSSES",
    "bco_loss",
    "dpo_loss",
    "gae",
    "group_advantages",
    "grpo_loss",
    "importance_weights",
    "kto_loss",
    "linear_jsd",
    "linear_logprobs",
    "masked_mean",
    "masked_var",
    "masked_whiten",
    "ppo_policy_loss",
    "ppo_value_loss",
    "reward_loss",
    "selective_log_softmax",
    "shift_padding_left",
    "shorten_horizon",
    "split_by_label",
]
