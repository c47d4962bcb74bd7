"""Where each line of metrics goes: the run's logs, wandb, the terminal and the health checks."""

import contextlib
from collections.abc import Iterator
from typing import Any

from minirl import console
from minirl.runs.health import Health
from minirl.runs.run_folder import METRICS, SAMPLES, RunFolder, is_evaluation, read_lines
from minirl.runs.trackers import Tracker

_SHOWN = "loss", "reward", "kl", "rewards/accuracies", "rewards/margins", "perplexity"


def summary(line: dict[str, Any], prefix: str = "") -> str:
    return "  ".join(
        f"{prefix}{name} {line[prefix + name]:.4g}" for name in _SHOWN if line.get(prefix + name) is not None
    )


class Monitor:
    def __init__(self, folder: RunFolder, tracker: Tracker, name: str, step: int, steps: int) -> None:
        self.folder, self.tracker, self.steps = folder, tracker, steps
        self.health = Health()
        for line in read_lines(folder.path / METRICS):
            self.health.observe(line)
        self.bar = console.progress()
        self.task = self.bar.add_task(name, total=steps, completed=step, status="")

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        failed = True
        try:
            with self.bar:
                yield
            failed = False
            for warning in self.health.conclude():
                console.warn(warning)
        finally:
            self.tracker.close(failed=failed)

    def log(self, line: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        step, evaluation = line["step"], is_evaluation(line)
        if samples:
            split = "eval" if evaluation else "train"
            self.folder.append(SAMPLES, [{"step": step, "split": split, **sample} for sample in samples])
        self.folder.append(METRICS, [line])
        self.tracker.log(line)
        if evaluation:
            console.note(f"step {step}/{self.steps}  {summary(line, 'eval/')}")
        elif self.bar.disable:
            console.note(f"step {step}/{self.steps}  {summary(line)}  {line['step_seconds']:.2f} s")
        else:
            self.bar.update(self.task, completed=step, status=summary(line))
        for warning in self.health.observe(line):
            console.warn(warning)
