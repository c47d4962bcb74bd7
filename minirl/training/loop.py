"""The one training loop: when to step, evaluate, log, save and stop."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import Any

from minirl.core import console
from minirl.core.errors import Diverged, Interrupted
from minirl.core.metrics import Metrics
from minirl.outputs.monitor import Monitor
from minirl.outputs.run_folder import RunFolder
from minirl.training import signals
from minirl.training.profiling import profiled
from minirl.training.trainer import Trainer


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, monitor: Monitor | None, saved_step: int) -> None:
        """Only the first process has a `monitor`. `saved_step` is that of the folder's newest checkpoint."""
        self.trainer, self.folder, self.monitor, self.saved_step = trainer, folder, monitor, saved_step
        self.config, self.is_main = trainer.config, trainer.runtime.rank == 0
        self.description = trainer.description()

    def train(self) -> None:
        """To the last step, or until `eval.patience` runs out. That step is then saved."""
        trainer, config = self.trainer, self.config
        progress, steps, stopping = trainer.progress, trainer.order.steps, trainer.early_stopping
        first = progress.step
        self._prune()
        with signals.deferred() as received:
            while (step := progress.step + 1) <= steps and not stopping.out_of_patience:
                if stop := trainer.runtime.all_gather(received[:1]):
                    self._interrupt(stop[0])
                with (
                    profiled(config.profile, step - first, step, self.folder.path, self.is_main),
                    self._saving_on_error(),
                ):
                    metrics = trainer.step()
                self._log(metrics)
                if step % config.eval.every == 0 or step == steps:
                    self.evaluate()
                if step % config.checkpoint.every == 0 or step == stopping.best_step:
                    self._save(trainer.state_dict())
            if self.saved_step != progress.step:
                self._save(trainer.state_dict())
        if progress.step < steps:
            console.note(f"stopped early: {config.eval.patience} evaluations brought no better {config.eval.best}")

    def evaluate(self) -> None:
        if self.trainer.eval_data is not None:
            with self._saving_on_error(evaluation_due=True):
                metrics = self.trainer.evaluate()
            self.trainer.early_stopping.observe(self.trainer.progress.step, metrics)
            self._log(metrics)

    def _log(self, metrics: Metrics) -> None:
        if self.monitor:
            samples = [sample for sampler in self.trainer.samplers for sample in sampler.take_samples()]
            self.monitor.log({"step": self.trainer.progress.step} | metrics, samples)

    def _save(self, state: dict[str, Any], *, evaluation_due: bool = False) -> None:
        if self.is_main:
            self.folder.sync_logs()
        parts = {name: part.save for name, part in self.trainer.tensor_parts().items()}
        record = self.description | state | {"evaluation_due": evaluation_due}
        self.folder.checkpoints.save(state["step"], parts, record, is_main=self.is_main)
        self.saved_step = state["step"]
        self._prune()

    def _prune(self) -> None:
        if self.is_main:
            self.folder.checkpoints.prune(self.config.checkpoint.keep, self.trainer.early_stopping.best_step)

    @contextlib.contextmanager
    def _saving_on_error(self, *, evaluation_due: bool = False) -> Iterator[None]:
        """If the work fails before a weight has moved, as when a reward function raises, the steps so far are saved."""
        trainer = self.trainer
        state, version = trainer.state_dict(), trainer.optimizer.version
        try:
            yield
        except Exception as error:
            intact = trainer.optimizer.version == version and not isinstance(error, Diverged)
            if intact and state["step"] > self.saved_step and trainer.runtime.world_size == 1:
                self._save(state, evaluation_due=evaluation_due)
                console.note(f"step {state['step']} is saved, and the same command continues from it")
            raise

    def _interrupt(self, number: int) -> None:
        step = self.trainer.progress.step
        if step > self.saved_step:
            self._save(self.trainer.state_dict())
        again = shlex.quote(str(self.folder.path / "config.yaml"))
        raise Interrupted(f"stopped after step {step}. To continue: minirl run {again}", number)
