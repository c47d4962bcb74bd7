"""KTO (Ethayarajh et al. 2024): learning from completions that are each labelled desirable or not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Literal

from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Config, InputError, Metrics, Run, label_metrics, setting, warn, with_margin

ROWS = "labelled"
LR = 1e-6
EVAL_ROWS = 1024


@dataclass(frozen=True)
class Settings:
    beta: float = setting(0.1, "How tightly the policy is held to the reference.", above=0)
    loss: Literal["kto", "apo_zero_unpaired"] = setting("kto", "`apo_zero_unpaired` has no KL baseline to compute.")
    desirable_weight: float = setting(1.0, "Weight of the desirable rows' losses.", least=0)
    undesirable_weight: float = setting(1.0, "Weight of the undesirable rows' losses.", least=0)


def check(config: Config, settings: Settings) -> None:
    if settings.loss == "kto" and config.train.batch_size == 1:
        raise InputError("train.batch_size must be at least 2 for kto: its baseline pairs prompts with other rows")


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.run, self.settings = run, settings
        prompts = (run.data.take([n])[0].prompt for n in range(len(run.data)))
        if settings.loss == "kto" and all(a == b for a, b in pairwise(prompts)):
            raise InputError("data.path: kto's baseline needs two different prompts. Try kto.loss=apo_zero_unpaired")
        assert run.data.labels is not None
        advise(int(run.data.labels.sum()), int((~run.data.labels).sum()), settings)
        self.policy = run.policy()
        self.reference = run.reference(self.policy, also=self.mismatched if settings.loss == "kto" else None)

    def step(self, batch: Batch) -> Metrics:
        return self.apply(self.run.learner.step, batch)

    def evaluate(self, batch: Batch) -> Metrics:
        return self.apply(self.run.learner.evaluate, batch)

    def summarize(self, metrics: Metrics) -> Metrics:
        return with_margin(metrics)

    def apply(self, action: Callable[..., Metrics], batch: Batch) -> Metrics:
        s, kl = self.settings, 0.0
        if s.loss == "kto":  # over the whole step, so that micro-batches of any size give the same update
            others = self.mismatched(batch)
            ratios = self.run.learner.score(others, self.policy.logprobs) - self.reference.logprobs(others)
            kl = ratios.sum(1).mean().clamp(min=0).item()

        def loss(part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            logps, reference = self.policy.logprobs(part).sum(1), self.reference.logprobs(part).sum(1)
            losses = ops.kto_loss(
                logps,
                reference,
                part.labels,
                kl=kl,
                beta=s.beta,
                desirable_weight=s.desirable_weight,
                undesirable_weight=s.undesirable_weight,
                loss=s.loss,
            )
            right = (logps - reference > kl) == part.labels
            return losses, label_metrics(part, logps, reference, s.beta) | {"rewards/accuracies": right}

        return with_margin(action(batch, loss, per="row")) | ({"kl": kl} if s.loss == "kto" else {})

    def mismatched(self, batch: Batch) -> Batch:
        """Each prompt with the completion of the nearest row before it that has another prompt."""
        rows, mixed = batch.examples, []
        for i, row in enumerate(rows):
            before = (rows[i - back] for back in range(1, len(rows)))
            elsewhere = (self.run.data.take([n])[0] for n in range(len(self.run.data)))  # for a lone row or pair
            donor = next(other for other in chain(before, elsewhere) if other.prompt != row.prompt)
            room = self.run.max_length - len(row.prompt)
            trained = donor.trained and [donor.trained[0][:room]]
            mixed.append(replace(row, completions=[donor.completions[0][:room]], trained=trained))
        return Batch(mixed, batch.device)


def advise(desirable: int, undesirable: int, settings: Settings) -> None:
    """The paper wants the weighted desirable rows to be 1 to 4/3 times the weighted undesirable ones."""
    good, bad = desirable * settings.desirable_weight, undesirable * settings.undesirable_weight
    counts = f"the data has {desirable:,} desirable and {undesirable:,} undesirable rows"
    if not desirable or not undesirable:
        warn(f"{counts}. With one class, KTO can only push every completion the same way")
    elif not 0.9 * bad <= good <= 1.5 * bad:
        low = bad / desirable
        warn(f"{counts}. To balance them, set kto.desirable_weight between {low:.3g} and {low * 4 / 3:.3g}")
