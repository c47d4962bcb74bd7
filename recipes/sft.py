"""Supervised fine-tuning: the mean negative log-prob of the step's trained tokens."""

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
        self.learner, self.policy = run.learner, run.policy()

    def step(self, batch: Batch) -> Metrics:
        return self.learner.step(batch, self.loss, per="token")

    def evaluate(self, batch: Batch) -> Metrics:
        return self.learner.evaluate(batch, self.loss, per="token")

    def summarize(self, metrics: Metrics) -> Metrics:
        return metrics | {"perplexity": math.exp(min(metrics["loss"], 700))}

    def loss(self, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return -self.policy.logprobs(part), {}
