"""The best evaluation so far, for keeping its checkpoint and for stopping early."""

import math
from typing import Any

from minirl.config.settings import EvalSettings
from minirl.core.errors import InputError
from minirl.data import Rows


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

    def observe(self, step: int, metrics: dict[str, float]) -> None:
        if self.settings.best is None:
            return
        name = "eval/" + self.settings.best.removeprefix("eval/")
        if name not in metrics:
            raise InputError(f"eval.best must be one of {', '.join(metrics)}, not {self.settings.best}")
        sign = self._sign(name)
        if sign * metrics[name] > sign * self.record.get("value", -sign * math.inf):
            self.record |= {"value": metrics[name], "step": step, "since": 0}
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
