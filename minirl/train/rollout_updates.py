"""Several updates from one rollout."""

from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np
from torch import Tensor

from minirl import seeds
from minirl.data.batch import Batch
from minirl.metrics import Metrics
from minirl.models.policy import Policy
from minirl.rollout.sampler import Rollout
from minirl.train.learner import Learner, Per

# Like a LossFunction. It is also given the rollout's log-probs for its part, or None while the policy has not moved.
ClippedLoss = Callable[[Batch, Tensor | None], tuple[Tensor, dict[str, Tensor]]]


def minibatches(batch: Batch, epochs: int, count: int, seed: int, step: int) -> list[list[int]]:
    """The rows of each update."""
    shuffler = seeds.generator(seed, step, seeds.Stream.MINIBATCHES)
    orders = [shuffler.permutation(len(batch)) for _ in range(epochs)]
    count = min(count, len(batch))  # an epoch's last batch can be short
    return [sorted(rows.tolist()) for order in orders for rows in np.array_split(order, count)]


def train(
    rollout: Rollout,
    plan: list[list[int]],
    loss: ClippedLoss,
    per: Per,
    skip: Collection[int],
    policy: Policy,
    learner: Learner,
) -> Metrics:
    if rollout.unrated:  # momentum and weight decay must not move the model either
        return {}
    old, fed = rollout.logps, rollout.batch.rows(row for row in range(len(rollout.batch)) if row not in skip)
    if len(plan) > 1 and fed and policy.is_half():
        # In half precision the sampler's rounding differs from training's by enough to be mistaken for a change.
        old = old.index_copy(0, fed.index, learner.score(fed, policy.logprobs))
    reports: dict[str, list[float]] = defaultdict(list)
    for i, rows in enumerate(plan):
        metrics = learner.step(
            rollout.batch.rows(rows),
            lambda part, moved=i > 0: loss(part, old[part.index] if moved else None),  # type: ignore[misc]
            per=per,
            skip={place for place, row in enumerate(rows) if row in skip},
        )
        for name, value in metrics.items():
            reports[name].append(value)
    return {name: sum(values) / len(values) for name, values in reports.items()}
