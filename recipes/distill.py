"""On-policy distillation (Agarwal et al. 2024).

The student samples completions, and at each of their tokens it learns the teacher's whole
distribution. It is thus corrected on the mistakes that it really makes.
"""

from dataclasses import dataclass

from torch import Tensor

from minirl.recipe import REQUIRED, Batch, Metrics, Run, Uses, setting

ROWS = "prompts"
LR = 1e-5
EVAL_ROWS = 1024


@dataclass(frozen=True)
class Settings:
    teacher: str = setting(
        REQUIRED,
        "A causal model with the student's tokenizer: hub name or folder.",
        path=True,
    )
    beta: float = setting(
        1.0,
        "Generalised JSD: 1 is the reverse KL, and 0 the forward KL.",
        least=0,
        most=1,
    )


def uses(settings: Settings) -> Uses:
    return Uses(
        frozen_models={"distill.teacher": settings.teacher},
        teacher="distill.teacher",
        rewards=False,
        metrics=("teacher_kl",),
    )


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.learner = run.learner
        self.beta = settings.beta
        self.policy = run.policy()
        self.sampler = run.sampler(self.policy)
        self.teacher = run.frozen_model(run.source(settings.teacher, "distill.teacher"))

    def step(self, prompts: Batch) -> Metrics:
        rollout = self.sampler.rollout(prompts, entropy=True)
        return self.learner.step(rollout.batch, self.loss, per="token") | rollout.metrics

    def evaluate(self, prompts: Batch) -> Metrics:
        rollout = self.sampler.rollout(prompts)
        return self.learner.evaluate(rollout.batch, self.loss_and_kl, per="token") | rollout.metrics

    def loss(self, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the divergence from the teacher at each token of a micro-batch."""
        return self.policy.divergence(part, self.teacher, beta=self.beta), {}

    def loss_and_kl(self, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return `loss` with the reverse KL as a metric, by which runs of any `beta` compare."""
        losses, _ = self.loss(part)
        kl = losses if self.beta == 1 else self.policy.divergence(part, self.teacher)
        return losses, {"teacher_kl": kl}
