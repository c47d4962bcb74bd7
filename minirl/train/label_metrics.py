"""Metrics for recipes whose rows are labelled desirable or undesirable."""

import torch
from torch import Tensor

from minirl import ops
from minirl.data.batch import Batch
from minirl.metrics import Metrics


def label_metrics(part: Batch, logps: Tensor, reference_logps: Tensor, beta: float) -> dict[str, Tensor]:
    """Rewards and log-probs by class, from those of whole completions [N].

    A class that a step lacks gives empty tensors, which the learner leaves out.
    """
    # Split on the host: on a GPU, the size of each class would be a result to wait for.
    classes = ops.split_by_label(Batch(part.examples).labels)
    desirable, undesirable = (part.tensor(rows, torch.long) for rows in classes)
    rewards = beta * (logps - reference_logps)
    return {
        "rewards/chosen": rewards[desirable],
        "rewards/rejected": rewards[undesirable],
        "logps/chosen": logps[desirable],
        "logps/rejected": logps[undesirable],
        "reference_logps/chosen": reference_logps[desirable],
    }


def with_margin(metrics: Metrics) -> Metrics:
    """A step's `label_metrics`, with the distance between the classes' mean rewards if it had both."""
    if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
        return metrics | {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}
    return metrics
