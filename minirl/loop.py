"""The one training loop: data order, evaluation, logging, saving and signals."""

import contextlib
import json
import random
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from minirl import console, signals
from minirl.batch import Batch
from minirl.best import Best
from minirl.context import Run
from minirl.errors import Diverged, InputError, Interrupted, MinirlError
from minirl.folder import RunFolder
from minirl.learner import Metrics, Size
from minirl.memory import GB
from minirl.monitor import Monitor
from minirl.optimizer import schedule
from minirl.plan import Plan
from minirl.profiling import profiled
from minirl.scaling import LossScale


class Recipe(Protocol):
    def step(self, batch: Batch) -> Metrics: ...
    def evaluate(self, batch: Batch) -> Metrics: ...


def seed_everything(*seed: int) -> None:
    """Before each step, so that users' code may draw from the global generators and still resume exactly."""
    number = int(np.random.RandomState(seed).randint(2**31))
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def take_step(run: Run, recipe: Recipe, batch: Batch, share: float) -> Metrics:
    """One step at `share` of the peak learning rate, with its timings."""
    runtime, learner = run.runtime, run.learner
    seed_everything(run.config.seed, run.step, 3)
    learner.optimizer.set_rate(share)
    learner.tokens, start = 0, runtime.clock()
    runtime.seconds.clear()
    metrics = {name: float(value) for name, value in recipe.step(batch).items()}
    peak = runtime.peak_memory()
    runtime.end_step()
    seconds = runtime.clock() - start
    return {
        **metrics,
        "lr": run.config.optimizer.lr * share,
        "step_seconds": seconds,
        "tokens_per_second": learner.tokens / seconds,
        "peak_memory_gb": peak / GB,
        **{f"time/{phase}": spent for phase, spent in runtime.seconds.items()},
    }


def _as_saved(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a recipe's state. One that a checkpoint would change is refused now, not at the first save."""
    with contextlib.suppress(TypeError, ValueError):
        if (copy := json.loads(json.dumps(state))) == state:
            return copy
    raise MinirlError(f"run.state must hold only numbers, strings, lists and string-keyed dicts, not {state!r:.200}")


class Loop:
    def __init__(self, run: Run, recipe: Recipe, folder: RunFolder, description: dict[str, Any]) -> None:
        self.run, self.recipe, self.folder, self.description = run, recipe, folder, description
        self.config, self.writes = run.config, run.runtime.rank == 0
        self.plan = Plan(len(run.data), run.config)
        self.monitor: Monitor | None = None  # the first process's
        self.saved = 0  # the step of the newest checkpoint
        self.best = Best(run.config.eval, None if run.eval_data is None else run.eval_data.fingerprint)
        self.evaluation_due = False
        self.metrics: Metrics = {}  # of the last step and the last evaluation
        held_out = run.eval_data
        self.eval_batch = None if held_out is None else Batch(held_out.take(range(len(held_out))), run.runtime.device)
        if self.eval_batch is not None and not hasattr(recipe, "evaluate"):
            raise InputError("recipe: there is held-out data, and the recipe has no `evaluate`")

    def batch(self, step: int) -> Batch:
        return Batch(self.run.data.take(self.plan[step]), self.run.runtime.device)

    def _sizes(self) -> list[tuple[Size, Any]]:
        """Each size in use, with what it was chosen from."""
        device = self.run.runtime.device.type
        return [
            (self.run.learner.size, [self.config.train.micro_batch_tokens, device]),
            (self.run.rollout_size, [self.config.rollout.batch_size, device]),
        ]

    def prepare(self, state: dict[str, Any] | None) -> None:
        """What needs the starting weights. `state` is that of the checkpoint that will be loaded next."""
        for size, asked in self._sizes():
            if state and state["sizes"][size.key]["asked"] == asked:
                size.value = state["sizes"][size.key]["used"]
        for reference in self.run.references:
            # From step 1 even on a resume: a row scored beside other rows could differ in its last bit.
            steps = self.plan.steps if reference.also else min(self.plan.steps, self.plan.per_epoch)
            held_out = [] if self.eval_batch is None else [self.eval_batch]
            batches = (
                self.batch(step) if step <= steps else held_out[0] for step in range(1, steps + len(held_out) + 1)
            )
            reference.prepare(batches, steps + len(held_out))

    def restore(self, path: Path, state: dict[str, Any]) -> None:
        run = self.run
        try:
            for name, part in run.parts.items():
                part.load(path / name)
            run.learner.optimizer.load(path / "optimizer")
        except KeyError as error:
            raise InputError(f"{path} has no weight named {error}. It was saved under {state['versions']}") from error
        run.state.update(state["recipe"])
        run.step, run.learner.skips, self.metrics = state["step"], state["skips"], state["metrics"]
        if run.learner.scale and state.get("loss_scale"):  # `auto` can mean another precision on another card
            run.learner.scale = LossScale(**state["loss_scale"])
        self.saved = run.step if path.resolve() == self.folder.checkpoints.path(run.step).resolve() else 0
        self.evaluation_due = state["evaluation_due"]
        self.best.restore(state["best"])
        console.note(f"resuming from {path}")
        if self.plan.steps != state["steps"] and self.config.optimizer.schedule != "constant":
            console.note(f"the schedule now decays over {self.plan.steps} steps, not {state['steps']}, from here on")

    def save(self) -> None:
        run = self.run
        state = self.description | {
            "step": run.step,
            "steps": self.plan.steps,
            "recipe": run.state,
            "skips": run.learner.skips,
            "loss_scale": run.learner.scale and asdict(run.learner.scale),
            "best": self.best.record,
            "evaluation_due": self.evaluation_due,
            "metrics": self.metrics,
            "sizes": {size.key: {"asked": asked, "used": size.value} for size, asked in self._sizes()},
        }
        parts = {name: part.save for name, part in run.parts.items()} | {"optimizer": run.learner.optimizer.save}
        if self.writes:
            self.folder.sync_logs()
        self.folder.checkpoints.save(run.step, parts, state, writes=self.writes)
        self.saved = run.step
        self._prune()

    def _prune(self) -> None:
        if self.writes:
            self.folder.checkpoints.prune(self.config.checkpoint.keep, self.best.step)

    def train(self) -> None:
        """To the last step, or until `eval.patience` runs out. That step is then saved."""
        run, config, first = self.run, self.config, self.run.step
        self._prune()
        with signals.deferred() as received:
            if run.step == 0 or self.evaluation_due:
                self._evaluate()
            while run.step < self.plan.steps and not self.best.out_of_patience:
                if stop := run.runtime.gather(received[:1]):
                    self._interrupt(stop[0])
                with profiled(config.profile, run.step + 1 - first, run.step + 1, self.folder.path, self.writes):
                    self._step()
                if run.step % config.eval.every == 0 or run.step == self.plan.steps:
                    self._evaluate()
                if run.step % config.checkpoint.every == 0 or run.step == self.best.step:
                    self.save()
            if self.saved != run.step:
                self.save()
        if run.step < self.plan.steps:
            console.note(f"stopped early: {config.eval.patience} evaluations brought no better {config.eval.best}")

    @contextlib.contextmanager
    def _rescuing(self) -> Iterator[None]:
        """If the work fails before a weight has moved, as when a reward function raises, the steps so far are saved."""
        run, optimizer = self.run, self.run.learner.optimizer
        step, state, skips, optimizer.moved = run.step, _as_saved(run.state), run.learner.skips, False
        try:
            yield
        except Exception as error:
            if step > self.saved and run.runtime.world == 1 and not optimizer.moved and not isinstance(error, Diverged):
                run.step, run.state, run.learner.skips = step, state, skips
                self.save()
                console.note(f"step {step} is saved, and the same command continues from it")
            raise
        _as_saved(run.state)

    def _step(self) -> None:
        run = self.run
        with self._rescuing():
            run.step += 1
            share = schedule(self.config.optimizer, run.step, self.plan.steps)
            metrics = take_step(run, self.recipe, self.batch(run.step), share)
        self.metrics = {name: value for name, value in self.metrics.items() if name.startswith("eval/")} | metrics
        self._log(metrics)

    def _evaluate(self) -> None:
        if self.eval_batch is None:
            return
        seed_everything(self.config.seed, 0, 4)
        self.run.evaluating = self.evaluation_due = True
        with self._rescuing(), torch.no_grad():
            metrics = {f"eval/{name}": float(value) for name, value in self.recipe.evaluate(self.eval_batch).items()}
        self.run.evaluating = self.evaluation_due = False
        self.metrics |= metrics
        self.best.observe(self.run.step, metrics)
        self._log(metrics)

    def _log(self, metrics: Metrics) -> None:
        if self.monitor:
            samples = [sample for sampler in self.run.samplers for sample in sampler.latest]
            self.monitor.log({"step": self.run.step} | metrics, samples)

    def _interrupt(self, number: int) -> None:
        if self.run.step > self.saved:
            self.save()
        again = shlex.quote(str(self.folder.path / "config.yaml"))
        raise Interrupted(f"stopped after step {self.run.step}. To continue: minirl run {again}", number)
