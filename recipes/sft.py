"""Supervised fine-tuning: minimise the mean negative log-prob of the step's trained tokens."""

import math
from dataclasses import dataclass

from torch import Tensor

from minirl.recipe import Batch, Metrics, Run

ROWS = "completions"
LR = 2e-5
EVAL_ROWS = 1024


@dataclass(frozen=True)
class Settings:
    pass


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.learner = run.learner
        self.policy = run.policy()

    def step(self, batch: Batch) -> Metrics:
        return self.learner.step(batch, self.loss, per="token")

    def evaluate(self, batch: Batch) -> Metrics:
        return self.learner.evaluate(batch, self.loss, per="token")

    def loss(self, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of each token of a micro-batch, and no further metrics."""
        return -self.policy.logprobs(part), {}

    def summarize(self, metrics: Metrics) -> Metrics:
        """Return an evaluation's metrics with the perplexity, which is not a mean over chunks."""
        loss = min(metrics["loss"], 700)  # much above that, exp overflows
        return metrics | {"perplexity": math.exp(loss)}
