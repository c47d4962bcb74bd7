"""All that a recipe imports from minirl, besides `minirl.ops`. See docs/custom-recipes.md."""

import torch
from torch import Tensor

from minirl import ops
from minirl.config.job import Uses
from minirl.config.schema import REQUIRED, setting
from minirl.config.settings import Config
from minirl.console import warn
from minirl.data.batch import Batch, Example
from minirl.errors import InputError
from minirl.metrics import Metrics
from minirl.rollout.sampler import Rollout
from minirl.train.run import Run

__all__ = [
    "REQUIRED",
    "Batch",
    "Config",
    "Example",
    "InputError",
    "Metrics",
    "Rollout",
    "Run",
    "Uses",
    "label_metrics",
    "setting",
    "warn",
    "with_margin",
]


def label_metrics(part: Batch, logps: Tensor, reference_logps: Tensor, beta: float) -> dict[str, Tensor]:
    """Return the rewards and log-probs of each class of `labelled` rows, from whole completions' [N].

    A class that a step lacks gives empty tensors, which the learner leaves out.
    """
    # The rows are split on the host. On a GPU, the size of each class would be a result to wait for.
    labels_on_host = Batch(part.examples).labels
    desirable, undesirable = (part.tensor(rows, torch.long) for rows in ops.split_by_label(labels_on_host))
    rewards = beta * (logps - reference_logps)
    return {
        "rewards/chosen": rewards[desirable],
        "rewards/rejected": rewards[undesirable],
        "logps/chosen": logps[desirable],
        "logps/rejected": logps[undesirable],
        "reference_logps/chosen": reference_logps[desirable],
    }


def with_margin(metrics: Metrics) -> Metrics:
    """Return a step's `label_metrics`, with the gap between the classes' rewards if it had both."""
    if "rewards/chosen" not in metrics or "rewards/rejected" not in metrics:
        return metrics
    return metrics | {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}
