"""Sample a few completions for each prompt, and fine-tune on the best of them."""

from dataclasses import dataclass

import torch

from minirl.recipe import Batch, Metrics, Run, setting

ROWS = "prompts"  # or "completions", "pairs", "labelled"
LR = 1e-5  # the default for optimizer.lr


@dataclass(frozen=True)
class Settings:  # in a config, the section named after this file
    samples: int = setting(4, "Completions per prompt.", least=2)


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run, self.samples = run, settings.samples
        self.policy = run.policy()
        self.sampler = run.sampler(self.policy)
        run.state["tokens_kept"] = 0  # saved with each checkpoint

    def step(self, prompts: Batch) -> Metrics:
        rollout = self.sampler.rollout(prompts, group_size=self.samples)
        best = rollout.rewards.view(-1, self.samples).argmax(1)
        keep = torch.nn.functional.one_hot(best, self.samples).flatten()
        self.run.state["tokens_kept"] += int((rollout.batch.lengths * keep).sum())

        def loss(part: Batch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
            nll = -self.policy.logprobs(part).sum(1) / part.lengths
            return self.samples * keep[part.index] * nll, {"nll": nll}

        metrics = self.run.learner.step(rollout.batch, loss, per="completion")
        return metrics | rollout.metrics | self.run.state

    def evaluate(self, prompts: Batch) -> Metrics:
        return self.sampler.rollout(prompts).metrics
