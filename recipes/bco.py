"""BCO (Jung et al. 2024): the implicit reward is trained as a classifier of desirable completions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Config, Example, InputError, Metrics, Run, label_metrics, setting, with_margin

ROWS = "labelled"
LR = 1e-6
EVAL_ROWS = 1024


@dataclass(frozen=True)
class Settings:
    beta: float = setting(0.1, "How tightly the policy is held to the reference.", above=0)
    embedding_model: str | None = setting(
        None, "A prompt encoder, to match the undesirable rows' prompts to the desirable ones'.", path=True
    )
    prompt_sample_size: int = setting(1024, "Prompts of each class to fit the matching on.", least=1)
    min_density_ratio: float = setting(0.5, "The least weight that matching gives a row.", least=0)
    max_density_ratio: float = setting(10.0, "The largest weight that matching gives a row.", above=0)


def check(config: Config, settings: Settings) -> None:
    if settings.min_density_ratio > settings.max_density_ratio:
        raise InputError("bco.min_density_ratio is above bco.max_density_ratio")


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run, self.settings = run, settings
        self.policy = run.policy()
        self.reference = run.reference(self.policy)
        run.state.update(baseline=0.0, rows_seen=0)
        if settings.embedding_model:
            self.embedder = run.embedder(run.source(settings.embedding_model, "bco.embedding_model"))
            run.state["prompt_classifier"] = self.fit_prompt_classifier()  # a resume puts the saved one in its place

    def step(self, batch: Batch) -> Metrics:
        metrics, state = self.apply(self.run.learner.step, batch), self.run.state
        if "skipped" not in metrics:  # the baseline is the mean of every reward trained on so far
            state["rows_seen"] += len(batch)
            state["baseline"] += (metrics["rewards/mean"] - state["baseline"]) * len(batch) / state["rows_seen"]
        return metrics

    def evaluate(self, batch: Batch) -> Metrics:
        return self.apply(self.run.learner.evaluate, batch)

    def summarize(self, metrics: Metrics) -> Metrics:
        return with_margin(metrics)

    def apply(self, action: Callable[..., Metrics], batch: Batch) -> Metrics:
        beta, baseline, weights = self.settings.beta, self.run.state["baseline"], self.weights(batch)

        def loss(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            logps, reference = self.policy.logprobs(part).sum(1), self.reference.logprobs(part).sum(1)
            losses = ops.bco_loss(
                logps, reference, part.labels, baseline=baseline, beta=beta, undesirable_weights=weights[part.index]
            )
            rewards = beta * (logps - reference)
            metrics = {"rewards/mean": rewards, "rewards/accuracies": (rewards > baseline) == part.labels}
            return losses, label_metrics(part, logps, reference, beta) | metrics

        return with_margin(action(batch, loss, per="row")) | {"baseline": baseline}

    def weights(self, batch: Batch) -> Tensor:
        """Distribution matching: an undesirable row counts by the odds that its prompt is a desirable one's."""
        weights, s = torch.ones(len(batch), device=batch.device), self.settings
        if s.embedding_model and len(rows := ops.split_by_label(batch.labels)[1]):
            features = self.features(batch.rows(rows.tolist()).examples)
            odds = (features @ features.new_tensor(self.run.state["prompt_classifier"])).exp()
            weights[rows] = odds.clamp(s.min_density_ratio, s.max_density_ratio).float().to(batch.device)
        return weights

    def features(self, examples: list[Example]) -> Tensor:
        """The prompts' embeddings, and a 1 for the intercept."""
        embeddings = self.embedder(examples).cpu().double()
        return torch.nn.functional.pad(embeddings, (0, 1), value=1.0)

    def fit_prompt_classifier(self) -> list[float]:
        data, shuffler = self.run.data, np.random.RandomState(self.run.config.seed)
        classes = [rows.numpy() for rows in ops.split_by_label(torch.tensor(data.labels))]
        if not all(map(len, classes)):
            raise InputError("bco.embedding_model matches one class to the other, and the data has only one")
        samples = [shuffler.permutation(rows)[: self.settings.prompt_sample_size].tolist() for rows in classes]
        return logistic_regression(*(self.features(data.take(rows)) for rows in samples)).tolist()


def logistic_regression(positive: Tensor, negative: Tensor) -> Tensor:
    """By Newton's method, with the classes weighted equally and a unit L2 penalty on all but the intercept."""
    x = torch.cat([positive, negative])
    y = (torch.arange(len(x)) < len(positive)).to(x.dtype)
    share = len(x) / 2 * (y / len(positive) + (1 - y) / len(negative))
    w, penalty = x.new_zeros(x.shape[1]), torch.cat([x.new_ones(x.shape[1] - 1), x.new_zeros(1)])
    for _ in range(25):
        p = (x @ w).sigmoid()
        curvature = x.T @ (x * (share * p * (1 - p))[:, None]) + penalty.diag()
        w = w - torch.linalg.solve(curvature, x.T @ (share * (p - y)) + penalty * w)
    return w
