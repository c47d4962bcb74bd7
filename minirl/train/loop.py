"""The one training loop: when to step, evaluate, log, save and stop."""

import contextlib
import math
import shlex
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from minirl import calls, console
from minirl.engine.weights import finish_restoring
from minirl.errors import Diverged, Interrupted
from minirl.metrics import Metrics
from minirl.runs.monitor import Monitor
from minirl.runs.run_folder import RunFolder
from minirl.train import signals
from minirl.train.profiling import profiled
from minirl.train.trainer import Trainer


class _WholeStep(NamedTuple):
    """It can be saved for as long as the optimizer is at this `version`."""

    state: dict[str, Any]
    version: int


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, monitor: Monitor | None, saved_step: int) -> None:
        """Only the first process has a `monitor`. `saved_step` is that of the folder's newest checkpoint."""
        self.trainer, self.folder, self.monitor, self.saved_step = trainer, folder, monitor, saved_step
        self.config, self.is_main = trainer.config, trainer.runtime.rank == 0
        self.description = trainer.description()
        self._stop, self._saving = signals.Stop(), False
        self._saved_at = time.monotonic()
        self._mark(evaluation_due=False)

    def train(self, *, evaluation_due: bool) -> None:
        """To the last step, or until `eval.patience` runs out. However it ends, the last whole step is saved."""
        trainer, config = self.trainer, self.config
        progress, steps, stopping = trainer.progress, trainer.order.steps, trainer.early_stopping
        first = progress.step
        with self._stop.deferring(), self._saving_at_the_end():
            self._mark(evaluation_due=evaluation_due)
            self._evaluate_if_due()
            self._prune()
            while (step := progress.step + 1) <= steps and not stopping.out_of_patience:
                self._stop_if_asked()
                with (
                    profiled(config.profile, step - first, step, self.folder.path, self.is_main),
                    self._stop.abandonable(self._can_save_alone),
                ):
                    metrics = trainer.step()
                self.log(metrics)
                self._mark(evaluation_due=step % config.eval.every == 0 or step == steps)
                if step % config.checkpoint.every == 0 or step == steps or self._save_is_overdue():
                    self._save()
                self._evaluate_if_due()
            self._save()
            self._prune()
            self._stop_if_asked()
        if progress.step < steps:
            console.note(f"stopped early: {config.eval.patience} evaluations brought no better {config.eval.best}")

    def log(self, metrics: Metrics) -> None:
        if self.monitor and metrics:
            samples = [sample for sampler in self.trainer.samplers for sample in sampler.take_samples()]
            self.monitor.log({"step": self.trainer.progress.step} | metrics, samples)

    def _mark(self, *, evaluation_due: bool) -> None:
        """A checkpoint is saved before its step's evaluation, which a resume then makes again."""
        due = {"evaluation_due": evaluation_due and self.trainer.eval_data is not None}
        self._whole = _WholeStep(self.trainer.state_dict() | due, self.trainer.optimizer.version)

    def _evaluate_if_due(self) -> None:
        if not self._whole.state["evaluation_due"]:
            return
        trainer, step = self.trainer, self.trainer.progress.step
        self._stop_if_asked()
        with self._stop.abandonable(self._can_save_alone):
            metrics = trainer.evaluate()
        trainer.observe(metrics)
        self.log(metrics)
        self._mark(evaluation_due=False)
        if step == trainer.early_stopping.best_step:
            self._save()

    def _save_is_overdue(self) -> bool:
        """By any process's clock, since all must save together."""
        minutes = (time.monotonic() - self._saved_at) / 60
        return any(self.trainer.runtime.all_gather([minutes >= (self.config.checkpoint.minutes or math.inf)]))

    def _can_save_alone(self) -> bool:
        """No weight has moved since the last whole step, and no other process is needed to gather them."""
        return self.trainer.optimizer.version == self._whole.version and not self.config.model.shard

    def _save(self) -> None:
        if (step := self._whole.state["step"]) <= self.saved_step:
            return
        self._saving = True
        finish_restoring()
        finite = self.trainer.optimizer.weights_are_finite()
        if not all(self.trainer.runtime.all_gather([finite]) if self.config.model.shard else [finite]):
            raise Diverged(f"the weights are not finite after step {step}")
        if self.is_main:
            self.folder.sync_logs()
        self.folder.checkpoints.save(
            step, self.trainer.tensor_parts(), self.description | self._whole.state, is_main=self.is_main
        )
        self.saved_step = step
        self._saved_at = time.monotonic()
        self._prune()
        self._saving = False

    def _prune(self) -> None:
        if self.is_main:
            self.folder.checkpoints.prune(self.config.checkpoint.keep, self.trainer.early_stopping.best_step)

    @contextlib.contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        """If anything fails before a weight has moved, as when a reward function raises, the steps so far are saved."""
        try:
            yield
        except BaseException as error:
            if self._saving or isinstance(error, Diverged | Interrupted) or not self._can_save_alone():
                raise
            before = self.saved_step
            self._save()
            if self._stop.signal is not None:  # a reward's worker or another process may have died of the same signal
                calls.left_running.set()
                raise self._interrupted(self._stop.signal) from error
            if self.saved_step > before:
                console.note(f"step {self.saved_step} is saved, and the same command continues from it")
            raise

    def _stop_if_asked(self) -> None:
        if number := max(self.trainer.runtime.all_gather([self._stop.signal or 0])):
            self._save()
            raise self._interrupted(number)

    def _interrupted(self, number: int) -> Interrupted:
        again = shlex.quote(str(self.folder.path / "config.yaml"))
        return Interrupted(f"stopped after step {self.saved_step}. To continue: minirl run {again}", number)
