"""A reward model: Bradley-Terry on pairs (Christiano et al. 2017; Stiennon et al. 2020)."""

import math
from dataclasses import dataclass

from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, InputError, Metrics, Run, Uses, setting

ROWS = "pairs"
LR = 1e-5
EVAL_ROWS = 1024


@dataclass(frozen=True)
class Settings:
    margin: float = setting(0.0, "How far chosen should score above rejected. A `margin` column adds to it.")
    centering: float = setting(0.0, "Weight of a term that keeps the scores' mean near 0. 0.01 is usual.", least=0)


def uses(settings: Settings) -> Uses:
    return Uses(policy=False, reward_model=True, columns=("margin",))


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.learner, self.settings, self.model = run.learner, settings, run.reward_model()
        for rows in run.data, run.eval_data:  # a bad margin should not wait for its step
            for start in range(0, 0 if rows is None else len(rows), 1000):
                assert rows is not None
                margins(Batch(rows.take(range(start, min(start + 1000, len(rows))))))

    def step(self, batch: Batch) -> Metrics:
        return self.learner.step(batch, self.loss, per="row")

    def evaluate(self, batch: Batch) -> Metrics:
        return self.learner.evaluate(batch, self.loss, per="row")

    def loss(self, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = self.model.scores(part).view(-1, 2).unbind(1)
        margin = self.settings.margin + part.tensor(margins(part))
        return ops.reward_loss(chosen, rejected, margin=margin, centering=self.settings.centering), {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
            "rewards/accuracies": chosen > rejected,
        }


def margins(batch: Batch) -> list[float]:
    """A row with no margin has 0."""
    found = []
    for example in batch.examples:
        value = example.columns.get("margin")
        try:
            found.append(float(value or 0))
        except (TypeError, ValueError):
            found.append(math.nan)
        if not math.isfinite(found[-1]):
            raise InputError(f"data: margin {value!r} is no number, in the row with the prompt {example.source!r:.100}")
    return found
