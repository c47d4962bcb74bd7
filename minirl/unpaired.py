"""What KTO and BCO both report about desirable and undesirable rows."""

from torch import Tensor

from minirl import ops
from minirl.learner import Metrics


def class_metrics(labels: Tensor, logps: Tensor, reference_logps: Tensor, beta: float) -> dict[str, Tensor]:
    """A class that a step lacks gives empty tensors, which the learner leaves out."""
    desirable, undesirable = ops.split_by_label(labels)
    rewards = beta * (logps - reference_logps)
    return {
        "rewards/chosen": rewards[desirable],
        "rewards/rejected": rewards[undesirable],
        "logps/chosen": logps[desirable],
        "logps/rejected": logps[undesirable],
        "reference_logps/chosen": reference_logps[desirable],
    }


def with_margin(metrics: Metrics) -> Metrics:
    if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
        return metrics | {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}
    return metrics
