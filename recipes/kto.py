"""KTO (Ethayarajh et al. 2024): learn from completions that are each labelled desirable or not.

A desirable completion's log-ratio to the reference is pushed above a baseline, and an undesirable
one's below it. The baseline is the policy's KL from the reference, estimated on mismatched rows:
each prompt with the completion of another.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Literal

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
    warn,
    with_margin,
)

ROWS = "labelled"
LR = 1e-6
EVAL_ROWS = 1024


@dataclass(frozen=True)
class Settings:
    beta: float = setting(0.1, "How tightly the policy is held to the reference.", above=0)
    loss: Literal["kto", "apo_zero_unpaired"] = setting(
        "kto",
        "`apo_zero_unpaired` has no KL baseline to compute.",
    )
    desirable_weight: float = setting(1.0, "Weight of the desirable rows' losses.", least=0)
    undesirable_weight: float = setting(1.0, "Weight of the undesirable rows' losses.", least=0)


def check(config: Config, settings: Settings) -> None:
    if settings.loss == "kto" and config.train.batch_size == 1:
        raise InputError("train.batch_size must be at least 2 for kto: its baseline pairs prompts with other rows")


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run = run
        self.settings = settings
        self.has_baseline = settings.loss == "kto"
        if self.has_baseline and all(a.prompt == b.prompt for a, b in pairwise(self.all_rows())):
            raise InputError("data.path: kto's baseline needs two different prompts. Try kto.loss=apo_zero_unpaired")
        warn_if_unbalanced(run, settings)
        self.policy = run.policy()
        # The reference's log-probs are computed before training, so it must know of these rows too.
        further_rows = self.mismatched if self.has_baseline else None
        self.reference = run.reference(self.policy, also=further_rows)

    def step(self, batch: Batch) -> Metrics:
        return self.apply_loss(self.run.learner.step, batch)

    def evaluate(self, batch: Batch) -> Metrics:
        return self.apply_loss(self.run.learner.evaluate, batch)

    def summarize(self, metrics: Metrics) -> Metrics:
        return with_margin(metrics)

    def apply_loss(self, step_or_evaluate: Callable[..., Metrics], batch: Batch) -> Metrics:
        """Give KTO's loss on `batch` to one of the learner's methods, and return the metrics."""
        settings = self.settings
        # The baseline is of the whole batch, so the update does not depend on the micro-batches.
        kl = self.estimate_kl(batch) if self.has_baseline else 0.0

        def loss(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            logps = self.policy.logprobs(part).sum(1)
            reference_logps = self.reference.logprobs(part).sum(1)
            losses = ops.kto_loss(
                logps,
                reference_logps,
                part.labels,
                kl=kl,
                beta=settings.beta,
                desirable_weight=settings.desirable_weight,
                undesirable_weight=settings.undesirable_weight,
                loss=settings.loss,
            )
            metrics = label_metrics(part, logps, reference_logps, settings.beta)
            metrics["rewards/accuracies"] = (logps - reference_logps > kl) == part.labels
            return losses, metrics

        metrics = with_margin(step_or_evaluate(batch, loss, per="row"))
        if self.has_baseline:
            metrics["kl"] = kl
        return metrics

    def estimate_kl(self, batch: Batch) -> float:
        """Return the mean log-ratio to the reference of the mismatched rows, and at least 0."""
        mismatched = self.mismatched(batch)
        logps = self.run.learner.score(mismatched, self.policy.logprobs)
        log_ratios = logps - self.reference.logprobs(mismatched)
        return log_ratios.sum(1).mean().clamp(min=0).item()

    def mismatched(self, batch: Batch) -> Batch:
        """Return each prompt with the nearest earlier completion of another prompt."""
        rows = batch.examples
        mismatched = []
        for position, row in enumerate(rows):
            earlier = (rows[position - back] for back in range(1, len(rows)))  # wraps round
            # A batch with only one prompt borrows a completion from the rest of the data.
            candidates = chain(earlier, self.all_rows())
            donor = next(other for other in candidates if other.prompt != row.prompt)
            room = self.run.max_length - len(row.prompt)
            completion = donor.completions[0][:room]
            trained = [donor.trained[0][:room]] if donor.trained else None
            mismatched.append(replace(row, completions=[completion], trained=trained))
        return Batch(mismatched, batch.device)

    def all_rows(self) -> Iterator[Example]:
        """Yield the training rows, reading each only when it is asked for."""
        for index in range(len(self.run.data)):
            yield self.run.data.take([index])[0]


def warn_if_unbalanced(run: Run, settings: Settings) -> None:
    """Warn if the classes' weights are far from the paper's advice.

    It wants the desirable rows to weigh 1 to 4/3 times as much in all as the undesirable ones.
    """
    assert run.data.labels is not None
    desirable = int(run.data.labels.sum())
    undesirable = int((~run.data.labels).sum())
    counts = f"the data has {desirable:,} desirable and {undesirable:,} undesirable rows"
    if not desirable or not undesirable:
        warn(f"{counts}. With one class, KTO can only push every completion the same way")
        return
    desirable_total = desirable * settings.desirable_weight
    undesirable_total = undesirable * settings.undesirable_weight
    if not 0.9 * undesirable_total <= desirable_total <= 1.5 * undesirable_total:
        low = undesirable_total / desirable
        high = low * 4 / 3
        warn(f"{counts}. To balance them, set kto.desirable_weight between {low:.3g} and {high:.3g}")
