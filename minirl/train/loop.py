"""The one training loop: when to step, evaluate, log, save and stop."""

import contextlib
import math
import shlex
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from minirl import calls, console
from minirl.engine.weights import finish_restoring
from minirl.errors import Diverged, Interrupted
from minirl.eval.evaluator import Evaluation, Evaluator
from minirl.metrics import Metrics
from minirl.runs.monitor import Monitor
from minirl.runs.store import RunStore, is_run
from minirl.train import signals
from minirl.train.trainer import Trainer


class Loop:
    def __init__(self, trainer: Trainer, evaluator: Evaluator, store: RunStore, monitor: Monitor | None) -> None:
        """Only the first process has a `monitor`."""
        self.trainer = trainer
        self.evaluator = evaluator
        self.store = store
        self.monitor = monitor
        self.config = trainer.config
        self.runtime = trainer.runtime
        self.evaluation: Evaluation | None = None  # of the present weights, if they have had one

        self._description = trainer.description()
        self._stop = signals.Stop()
        self._saved_step = 0
        self._saved_at = time.monotonic()
        self._is_saving = False
        # The state after the last whole step. It can be saved until the optimizer's version rises.
        self._whole_state: dict[str, Any] = {}
        self._whole_version = 0

    def train(self, *, saved_step: int, evaluation_due: bool) -> None:
        """Train to the last step, or until `eval.patience` runs out.

        However it ends, the last whole step is saved. `saved_step` is that of the newest checkpoint
        in the run's folder, and `evaluation_due` says that the present step lacks its evaluation.
        """
        trainer = self.trainer
        config = self.config
        first_step = trainer.run.step
        last_step = trainer.order.steps
        self._saved_step = saved_step
        self._mark_whole_step(evaluation_due=evaluation_due)

        with self._stop.deferring(), self._saving_after_a_failure():
            self._evaluate_if_due()
            self._prune()
            for step in range(first_step + 1, last_step + 1):
                if trainer.early_stopping.out_of_patience:
                    break
                self._stop_if_asked()
                with self._profiled(step, step - first_step), self._stop.abandonable(self._can_save_alone):
                    metrics = trainer.step()
                self.evaluation = None
                self._log(metrics, trainer.samples())

                is_last = step == last_step
                self._mark_whole_step(evaluation_due=is_last or step % config.eval.every == 0)
                if is_last or step % config.checkpoint.every == 0 or self._save_is_overdue():
                    self._save()
                self._evaluate_if_due()
            self._save()
            self._prune()
            self._stop_if_asked()
        if trainer.run.step < last_step:
            console.note(f"stopped early: {config.eval.patience} evaluations brought no better {config.eval.best}")

    def _log(self, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        if self.monitor and metrics:
            self.monitor.log(self.trainer.run.step, metrics, samples)

    def _mark_whole_step(self, *, evaluation_due: bool) -> None:
        """A checkpoint is saved before its step's evaluation, which a resume then makes again."""
        self._whole_state = self.trainer.state_dict()
        self._whole_state["evaluation_due"] = evaluation_due and self.trainer.setup.held_out is not None
        self._whole_version = self.trainer.optimizer.version

    def _evaluate_if_due(self) -> None:
        if not self._whole_state["evaluation_due"]:
            return
        trainer = self.trainer
        self._stop_if_asked()
        with self._stop.abandonable(self._can_save_alone):
            self.evaluation = self.evaluator.evaluate()
        self._log(self.evaluation.metrics, self.evaluation.samples)
        self._mark_whole_step(evaluation_due=False)
        if trainer.run.step == trainer.early_stopping.best_step:
            self._save()

    # Saving.

    def _save_is_overdue(self) -> bool:
        """Return whether it is by any process's clock, since all must save together."""
        minutes = (time.monotonic() - self._saved_at) / 60
        limit = self.config.checkpoint.minutes or math.inf
        return any(self.runtime.all_gather([minutes >= limit]))

    def _can_save_alone(self) -> bool:
        """Return whether the weights are the last whole step's, and all in this process."""
        return self.trainer.optimizer.version == self._whole_version and not self.config.model.shard

    def _save(self) -> None:
        step = self._whole_state["step"]
        if step <= self._saved_step:
            return
        self._is_saving = True
        finish_restoring()
        is_finite = self.trainer.optimizer.weights_are_finite()
        if self.config.model.shard:
            is_finite = all(self.runtime.all_gather([is_finite]))
        if not is_finite:
            raise Diverged(f"the weights are not finite after step {step}")
        state = self._description | self._whole_state
        self.store.save(self.trainer.tensor_parts(), state, writes=self.runtime.is_first)
        self._saved_step = step
        self._saved_at = time.monotonic()
        self._prune()
        self._is_saving = False

    def _prune(self) -> None:
        if self.runtime.is_first:
            self.store.checkpoints.prune(self.config.checkpoint.keep, self.trainer.early_stopping.best_step)

    # Stopping.

    @contextlib.contextmanager
    def _saving_after_a_failure(self) -> Iterator[None]:
        """Save the steps so far if something fails before a weight has moved, as a reward may."""
        try:
            yield
        except BaseException as error:
            if self._is_saving or isinstance(error, Diverged | Interrupted) or not self._can_save_alone():
                raise
            saved_before = self._saved_step
            self._save()
            if self._stop.signal is not None:
                # A reward's worker, or another process, may have died of the same signal.
                calls.left_running.set()
                raise self._interrupted(self._stop.signal) from error
            if self._saved_step > saved_before:
                console.note(f"step {self._saved_step} is saved, and the same command continues from it")
            raise

    def _stop_if_asked(self) -> None:
        number = max(self.runtime.all_gather([self._stop.signal or 0]))
        if number:
            self._save()
            raise self._interrupted(number)

    def _interrupted(self, number: int) -> Interrupted:
        config = shlex.quote(str(self.store.path / "config.yaml"))
        return Interrupted(f"stopped after step {self._saved_step}. To continue: minirl run {config}", number)

    @contextlib.contextmanager
    def _profiled(self, step: int, nth: int) -> Iterator[None]:
        """Record `step`, the `nth` since this start, as a trace and a table if the config asks."""
        settings = self.config.profile
        if not self.runtime.is_first or not settings.skip < nth <= settings.skip + settings.steps:
            yield
            return
        activities = [ProfilerActivity.CPU]
        order = "self_cpu_time_total"
        if torch.cuda.is_initialized():
            activities.append(ProfilerActivity.CUDA)
            order = "self_device_time_total"
        with torch.profiler.profile(activities=activities, profile_memory=settings.memory, acc_events=True) as profile:
            yield
        path = self.store.path / "profile" / f"step-{step:06d}"
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(f"{path}.json")
        path.with_suffix(".txt").write_text(profile.key_averages().table(sort_by=order, row_limit=40))
        console.note(f"profile: {path}.txt, and {path}.json for Perfetto")


def save_start_if_best(trainer: Trainer, store: RunStore) -> None:
    """Save step 0 while it is the best, since it may be the one to publish."""
    runtime = trainer.runtime
    if trainer.early_stopping.best_step != 0:
        return
    if runtime.from_first(lambda: is_run(store.path) and not store.checkpoints.path(0).exists()):
        state = trainer.description() | trainer.state_dict()
        store.save(trainer.tensor_parts(), state, writes=runtime.is_first)
