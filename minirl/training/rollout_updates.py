"""Several updates from one rollout."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from torch import Tensor

from minirl.core import seeds
from minirl.core.batch import Batch, Metrics
from minirl.models.policy import Policy
from minirl.sampling.sampler import Rollout
from minirl.training.learner import Learner, Per

# Like a LossFunction. It is also given the rollout's log-probs for its part, or None while the policy has not moved.
ClippedLoss = Callable[[Batch, Tensor | None], tuple[Tensor, dict[str, Tensor]]]


def minibatches(batch: Batch, epochs: int, count: int, seed: int, step: int) -> list[Batch]:
    shuffler = seeds.generator(seed, step, seeds.Stream.MINIBATCHES)
    orders = [shuffler.permutation(len(batch)) for _ in range(epochs)]
    count = min(count, len(batch))  # an epoch's last batch can be short
    return [batch.rows(sorted(rows.tolist())) for order in orders for rows in np.array_split(order, count)]


def train(
    rollout: Rollout, plan: list[Batch], loss: ClippedLoss, per: Per, policy: Policy, learner: Learner
) -> Metrics:
    old = rollout.logps
    if len(plan) > 1 and policy.is_half():
        # In half precision the sampler's rounding differs from training's by enough to be mistaken for a change.
        old = learner.score(rollout.batch, policy.logprobs)
    reports: dict[str, list[float]] = defaultdict(list)
    for i, minibatch in enumerate(plan):
        metrics = learner.step(minibatch, lambda part: loss(part, old[part.index] if i else None), per=per)  # noqa: B023
        for name, value in metrics.items():
            reports[name].append(value)
    return {name: sum(values) / len(values) for name, values in reports.items()}
