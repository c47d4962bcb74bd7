"""BCO (Jung et al. 2024): train the implicit reward as a classifier of desirable completions.

The classifier's logit is the reward less a baseline, the mean of all rewards so far. Where the two
classes have different kinds of prompts, it could tell them apart by the prompt alone. Distribution
matching prevents that, by weighing an undesirable row by how much its prompt is like a desirable
one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minirl import ops
from minirl.recipe import (
    Batch,
    Config,
    Example,
    InputError,
    Metrics,
    Run,
    label_metrics,
    setting,
    with_margin,
)

ROWS = "labelled"
LR = 1e-6
EVAL_ROWS = 1024
NEWTON_STEPS = 25


@dataclass(frozen=True)
class Settings:
    beta: float = setting(0.1, "How tightly the policy is held to the reference.", above=0)
    embedding_model: str | None = setting(
        None,
        "A prompt encoder, to match the undesirable rows' prompts to the desirable ones'.",
        path=True,
    )
    prompt_sample_size: int = setting(
        1024,
        "Prompts of each class to fit the matching on.",
        least=1,
    )
    min_density_ratio: float = setting(0.5, "The least weight that matching gives a row.", least=0)
    max_density_ratio: float = setting(
        10.0,
        "The largest weight that matching gives a row.",
        above=0,
    )


def check(config: Config, settings: Settings) -> None:
    if settings.min_density_ratio > settings.max_density_ratio:
        raise InputError("bco.min_density_ratio is above bco.max_density_ratio")


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run = run
        self.settings = settings
        self.policy = run.policy()
        self.reference = run.reference(self.policy)
        # A run that resumes gets its saved state in place of these values.
        run.state.update(baseline=0.0, rows_seen=0)
        if settings.embedding_model:
            source = run.source(settings.embedding_model, "bco.embedding_model")
            self.embedder = run.embedder(source)
            run.state["prompt_classifier"] = self.fit_prompt_classifier()

    def step(self, batch: Batch) -> Metrics:
        metrics = self.apply_loss(self.run.learner.step, batch)
        if "skipped" not in metrics:  # the baseline is a running mean of the rewards trained on
            state = self.run.state
            state["rows_seen"] += len(batch)
            error = metrics["rewards/mean"] - state["baseline"]
            state["baseline"] += error * len(batch) / state["rows_seen"]
        return metrics

    def evaluate(self, batch: Batch) -> Metrics:
        return self.apply_loss(self.run.learner.evaluate, batch)

    def summarize(self, metrics: Metrics) -> Metrics:
        return with_margin(metrics)

    def apply_loss(self, step_or_evaluate: Callable[..., Metrics], batch: Batch) -> Metrics:
        """Give BCO's loss on `batch` to one of the learner's methods, and return the metrics."""
        beta = self.settings.beta
        baseline = self.run.state["baseline"]
        weights = self.weights(batch)

        def loss(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            logps = self.policy.logprobs(part).sum(1)
            reference_logps = self.reference.logprobs(part).sum(1)
            losses = ops.bco_loss(
                logps,
                reference_logps,
                part.labels,
                baseline=baseline,
                beta=beta,
                undesirable_weights=weights[part.index],
            )
            rewards = beta * (logps - reference_logps)
            metrics = label_metrics(part, logps, reference_logps, beta)
            metrics["rewards/mean"] = rewards
            metrics["rewards/accuracies"] = (rewards > baseline) == part.labels
            return losses, metrics

        metrics = step_or_evaluate(batch, loss, per="row")
        return with_margin(metrics) | {"baseline": baseline}

    def weights(self, batch: Batch) -> Tensor:
        """Return each row's weight [N].

        It is 1, except that under distribution matching an undesirable row counts by the odds that
        its prompt is a desirable row's.
        """
        settings = self.settings
        weights = torch.ones(len(batch), device=batch.device)
        if not settings.embedding_model:
            return weights
        _, undesirable = ops.split_by_label(batch.labels)
        if len(undesirable):
            features = self.features(batch.rows(undesirable.tolist()).examples)
            coefficients = features.new_tensor(self.run.state["prompt_classifier"])
            odds = (features @ coefficients).exp()
            odds = odds.clamp(settings.min_density_ratio, settings.max_density_ratio)
            weights[undesirable] = odds.float().to(batch.device)
        return weights

    def features(self, examples: list[Example]) -> Tensor:
        """Return the embeddings of the rows' prompts, each ending in a 1 for the intercept."""
        embeddings = self.embedder(examples).cpu().double()
        return torch.nn.functional.pad(embeddings, (0, 1), value=1.0)

    def fit_prompt_classifier(self) -> list[float]:
        """Return the coefficients of a classifier that tells a row's label from its prompt."""
        data = self.run.data
        desirable, undesirable = ops.split_by_label(torch.tensor(data.labels))
        if not len(desirable) or not len(undesirable):
            raise InputError("bco.embedding_model matches one class to the other, and the data has only one")
        random = np.random.RandomState(self.run.config.seed)

        def sample_features(rows: Tensor) -> Tensor:
            sample = random.permutation(rows.numpy())[: self.settings.prompt_sample_size]
            return self.features(data.take(sample.tolist()))

        positive = sample_features(desirable)
        negative = sample_features(undesirable)
        return logistic_regression(positive, negative).tolist()


def logistic_regression(positive: Tensor, negative: Tensor) -> Tensor:
    """Return the coefficients that tell two classes of features apart, by Newton's method.

    The classes weigh the same. All coefficients but the last, the intercept, have a unit L2
    penalty.
    """
    features = torch.cat([positive, negative])
    count, width = features.shape
    labels = (torch.arange(count) < len(positive)).to(features.dtype)
    row_weights = count / 2 * (labels / len(positive) + (1 - labels) / len(negative))
    penalty = torch.cat([features.new_ones(width - 1), features.new_zeros(1)])
    coefficients = features.new_zeros(width)
    for _ in range(NEWTON_STEPS):
        probs = (features @ coefficients).sigmoid()
        gradient = features.T @ (row_weights * (probs - labels)) + penalty * coefficients
        curvatures = row_weights * probs * (1 - probs)
        hessian = features.T @ (features * curvatures[:, None]) + penalty.diag()
        coefficients = coefficients - torch.linalg.solve(hessian, gradient)
    return coefficients
