"""A reward model, trained on pairs by the Bradley-Terry loss.

The model gives each completion a score, and the difference between two scores is the log-odds that
the first is preferred (Christiano et al. 2017; Stiennon et al. 2020).
"""

import math
from dataclasses import dataclass

from torch import Tensor

from minirl import ops
from minirl.recipe import Batch, Example, InputError, Metrics, Run, Uses, setting

ROWS = "pairs"
LR = 1e-5
EVAL_ROWS = 1024
CHECKED_ROWS = 1000  # read at a time, so that checking the margins does not hold all the data


@dataclass(frozen=True)
class Settings:
    margin: float = setting(
        0.0,
        "How far chosen should score above rejected. A `margin` column adds to it.",
    )
    centering: float = setting(
        0.0,
        "Weight of a term that keeps the scores' mean near 0. 0.01 is usual.",
        least=0,
    )


def uses(settings: Settings) -> Uses:
    return Uses(policy=False, reward_model=True, columns=("margin",))


class Recipe:
    def __init__(self, run: Run, settings: Settings) -> None:
        self.learner = run.learner
        self.settings = settings
        self.model = run.reward_model()
        check_margins(run)

    def step(self, batch: Batch) -> Metrics:
        return self.learner.step(batch, self.loss, per="row")

    def evaluate(self, batch: Batch) -> Metrics:
        return self.learner.evaluate(batch, self.loss, per="row")

    def loss(self, part: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of each pair of a micro-batch, and its metrics."""
        chosen, rejected = self.model.scores(part).view(-1, 2).unbind(1)
        row_margins = part.tensor([margin_of(example) for example in part.examples])
        margin = self.settings.margin + row_margins
        losses = ops.reward_loss(chosen, rejected, margin=margin, centering=self.settings.centering)
        return losses, {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
            "rewards/accuracies": chosen > rejected,
        }


def margin_of(example: Example) -> float:
    """Return the number in a row's `margin` column, or 0 if it has none."""
    value = example.columns.get("margin")
    try:
        margin = float(value or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise InputError(f"data: margin {value!r} is no number, in the row with the prompt {example.source!r:.100}")
    return margin


def check_margins(run: Run) -> None:
    """Raise for a bad margin now, and not hours later at the step that has its row."""
    for rows in (run.data, run.eval_data):
        if rows is None:
            continue
        for start in range(0, len(rows), CHECKED_ROWS):
            stop = min(start + CHECKED_ROWS, len(rows))
            for example in rows.take(range(start, stop)):
                margin_of(example)
