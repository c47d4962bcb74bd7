"""The best evaluation so far, for publishing its checkpoint and for stopping early."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from minirl.config.settings import EvalSettings
from minirl.data.cache import Rows
from minirl.errors import InputError
from minirl.eval.statistics import Scores


class EarlyStopping:
    def __init__(self, settings: EvalSettings, held_out: Rows | None) -> None:
        rows = None if held_out is None else held_out.fingerprint
        if settings.best and rows is None:
            raise InputError("eval.best needs held-out data: set data.eval_path or data.eval_fraction")
        self.settings = settings
        self.record: dict[str, Any] = {"of": [settings.best, settings.goal, rows], "step": None, "since": 0}

    @property
    def best_step(self) -> int | None:
        return self.record["step"]

    @property
    def out_of_patience(self) -> bool:
        return self.record["since"] >= (self.settings.patience or math.inf)

    def state_dict(self) -> dict[str, Any]:
        return {"best": dict(self.record)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A best value counts only while the same thing is measured on the same rows."""
        if state["best"]["of"] == self.record["of"]:
            self.record = state["best"]

    def forget(self) -> None:
        self.record = {"of": self.record["of"], "step": None, "since": 0}

    def observe(self, step: int, metrics: dict[str, float], rewards: Mapping[str, Scores]) -> None:
        """`rewards` has the scores behind the metrics of rewards. An evaluation without the metric is ignored."""
        if self.settings.best is None:
            return
        name = self.settings.best.removeprefix("eval/")
        if (value := metrics.get(f"eval/{name}")) is None:
            if name in rewards or "value" in self.record:
                return
            raise InputError(f"eval.best must be one of {', '.join(metrics)}, not {self.settings.best}")
        sign = self._sign(f"eval/{name}")
        terms = rewards[name].terms if name in rewards else None
        tallies = [] if terms is None else [_tally(sign * each) for each in terms.reshape(-1, terms.shape[2]).T]
        best = self.record.get("tallies", [])
        if len(best) == len(tallies) and any(unrated for _, unrated, _ in best + tallies):
            is_best = _gain(best, tallies) > 0
        else:
            is_best = sign * value > sign * self.record.get("value", -sign * math.inf)
        if is_best:
            self.record |= {"value": value, "step": step, "since": 0, "tallies": tallies}
        else:
            self.record["since"] += 1

    def _sign(self, name: str) -> int:
        if self.settings.goal != "auto":
            return 1 if self.settings.goal == "max" else -1
        if name.startswith("eval/reward/") or name.endswith(("reward", "accuracies", "margins")):
            return 1
        if name.endswith(("loss", "perplexity")):
            return -1
        raise InputError(f"eval.goal must say whether {name} should be min or max")


def _tally(scores: np.ndarray) -> list[float]:
    """Return the sum of one reward's scores, how many are missing, and the lowest."""
    rated = scores[~np.isnan(scores)]
    return [float(rated.sum()), len(scores) - len(rated), float(rated.min()) if len(rated) else 0.0]


def _gain(best: list[list[float]], new: list[list[float]]) -> float:
    """Return how much more `new` has earned. A missing score counts as the lowest, so that it cannot make a best."""
    return sum(
        total - best_total + (unrated - best_unrated) * min(lowest, best_lowest)
        for (best_total, best_unrated, best_lowest), (total, unrated, lowest) in zip(best, new, strict=True)
    )
