"""The maths of minirl, as tensor functions that import only torch and work without the rest of it.

- `masks`: means, variances and padding under a mask.
- `advantages`: GAE, and advantages within a group of completions.
- `losses`: the losses of PPO, GRPO, reward models, KTO, BCO and DPO's family.
- `logprobs` and `divergence`: log-probs and KL from hidden states, without holding all the logits.

The names below are public. `tiles`, `cpu` and `cuda` have the kernels that these and the models
use.
"""

from minirl.ops.advantages import gae, group_advantages, shorten_horizon
from minirl.ops.divergence import linear_jsd
from minirl.ops.logprobs import linear_logprobs, selective_log_softmax
from minirl.ops.losses import (
    DPO_LOSSES,
    bco_loss,
    dpo_loss,
    grpo_loss,
    importance_weights,
    kto_loss,
    ppo_policy_loss,
    ppo_value_loss,
    reward_loss,
)
from minirl.ops.masks import masked_mean, masked_var, masked_whiten, shift_padding_left, split_by_label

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
