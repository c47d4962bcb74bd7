"""The best evaluation so far, for publishing its checkpoint and for stopping early."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from minirl.config.settings import EvalSettings
from minirl.data.cache import Rows
from minirl.errors import InputError
from minirl.eval.statistics import Scores
from minirl.metrics import Metrics


class EarlyStopping:
    def __init__(self, settings: EvalSettings, held_out: Rows | None) -> None:
        if settings.best and held_out is None:
            raise InputError("eval.best needs held-out data: set data.eval_path or data.eval_fraction")
        self._settings = settings
        rows = None if held_out is None else held_out.fingerprint
        self._measured = [settings.best, settings.goal, rows]
        self.forget()

    def forget(self) -> None:
        # `since` counts the evaluations after the best. That one also has a `value` and `tallies`.
        self.best: dict[str, Any] = {"of": self._measured, "step": None, "since": 0}

    @property
    def best_step(self) -> int | None:
        return self.best["step"]

    @property
    def out_of_patience(self) -> bool:
        return self.best["since"] >= (self._settings.patience or math.inf)

    def observe(self, step: int, metrics: Metrics, rewards: Mapping[str, Scores]) -> None:
        """Note whether an evaluation is the best. `rewards` has the scores behind those metrics."""
        if self._settings.best is None:
            return
        name = self._settings.best.removeprefix("eval/")
        value = metrics.get(f"eval/{name}")
        if value is None:
            if name in rewards or "value" in self.best:  # only this evaluation lacks it
                return
            raise InputError(f"eval.best must be one of {', '.join(metrics)}, not {self._settings.best}")

        sign = self._sign(name)
        tallies = _tallies(rewards[name], sign) if name in rewards else []
        best_tallies = self.best.get("tallies", [])
        some_unrated = any(unrated for _, unrated, _ in best_tallies + tallies)
        if some_unrated and len(best_tallies) == len(tallies):
            # A mean leaves out the unrated completions, so it would rise if bad ones went unrated.
            is_best = _gain(best_tallies, tallies) > 0
        else:
            worst = -sign * math.inf
            is_best = sign * value > sign * self.best.get("value", worst)
        if is_best:
            self.best |= {"value": value, "step": step, "since": 0, "tallies": tallies}
        else:
            self.best["since"] += 1

    def _sign(self, name: str) -> int:
        """Return 1 if the metric should be high, and -1 if it should be low."""
        if self._settings.goal != "auto":
            return 1 if self._settings.goal == "max" else -1
        if name.startswith("reward/") or name.endswith(("reward", "accuracies", "margins")):
            return 1
        if name.endswith(("loss", "perplexity")):
            return -1
        raise InputError(f"eval.goal must say whether eval/{name} should be min or max")

    def state_dict(self) -> dict[str, Any]:
        return {"best": dict(self.best)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A saved best counts only while the same thing is measured on the same rows."""
        if state["best"]["of"] == self._measured:
            self.best = state["best"]


def _tallies(scores: Scores, sign: int) -> list[list[float]]:
    """Return, for each reward in a sum, its total, how many scores it lacks, and its lowest."""
    if scores.terms is None:
        return []
    tallies = []
    for column in range(scores.terms.shape[2]):
        values = sign * scores.terms[..., column].ravel()
        rated = values[~np.isnan(values)]
        lowest = float(rated.min()) if len(rated) else 0.0
        tallies.append([float(rated.sum()), len(values) - len(rated), lowest])
    return tallies


def _gain(best: list[list[float]], new: list[list[float]]) -> float:
    """Return how much more `new` has earned. A missing score counts as the lowest one."""
    gain = 0.0
    for (best_total, best_unrated, best_lowest), (total, unrated, lowest) in zip(best, new, strict=True):
        gain += total - best_total + (unrated - best_unrated) * min(lowest, best_lowest)
    return gain
