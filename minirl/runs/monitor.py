"""Where each line of metrics goes: the logs, the trackers, the terminal and the health checks."""

from typing import Any

from minirl import console
from minirl.config import Job
from minirl.metrics import Metrics
from minirl.runs.health import Health
from minirl.runs.store import METRICS, SAMPLES, RunStore, is_evaluation
from minirl.runs.trackers import Tracker

_SHOWN = "loss", "reward", "kl", "rewards/accuracies", "rewards/margins", "perplexity"


class Monitor:
    """As a context, it shows a progress bar, and closes the trackers at the end."""

    def __init__(self, store: RunStore, job: Job, step: int, steps: int) -> None:
        self.tracker = Tracker(job.config, job.tree(), store.path, store.record["id"], step)
        self._store = store
        self._steps = steps
        self._health = Health()
        for line in store.lines(METRICS):  # so that no warning comes twice
            self._health.observe(line)
        self._bar = console.progress()
        self._task = self._bar.add_task(job.name, total=steps, completed=step, status="")

    def __enter__(self) -> "Monitor":
        self._bar.__enter__()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._bar.__exit__(kind, error, traceback)
            if error is None:
                for warning in self._health.conclude():
                    console.warn(warning)
        finally:
            self.tracker.close(failed=error is not None)

    def log(self, step: int, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        line = {"step": step, **metrics}
        split = "eval" if is_evaluation(line) else "train"
        if samples:
            self._store.log(SAMPLES, [{"step": step, "split": split, **sample} for sample in samples])
        self._store.log(METRICS, [line])
        self.tracker.log(line)

        progress = f"step {step}/{self._steps}"
        if split == "eval":
            console.note(f"{progress}  {_summary(metrics, 'eval/')}")
        elif self._bar.disable:
            console.note(f"{progress}  {_summary(metrics)}  {metrics['step_seconds']:.2f} s")
        else:
            self._bar.update(self._task, completed=step, status=_summary(metrics))
        for warning in self._health.observe(line):
            console.warn(warning)


def _summary(metrics: Metrics, prefix: str = "") -> str:
    names = [prefix + name for name in _SHOWN]
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names if name in metrics)
