"""A run's state in memory: its recipe, the step that changes it, and what a checkpoint holds."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from minirl import console, plugins, seeds
from minirl.allocation import BatchSize
from minirl.data.batch import Batch
from minirl.errors import InputError, MinirlError
from minirl.eval.early_stopping import EarlyStopping
from minirl.metrics import Metrics
from minirl.models.load import check_kind
from minirl.rollout.rewards import TrainerState
from minirl.train import memory
from minirl.train.optimizer import optimizer_class, schedule
from minirl.train.order import DataOrder
from minirl.train.run import Run, versions
from minirl.train.setup import Setup


class Trainer:
    """Making one loads the data, the recipe and its models, as they are before step 1."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.job = setup.job
        self.config = setup.config
        self.runtime = setup.runtime
        self._check_before_loading()

        self.order = DataOrder(len(setup.data.train), self.config, setup.origin.pins.batch_sizes)
        self.early_stopping = EarlyStopping(self.config.eval, setup.held_out)
        self.metrics: Metrics = {}  # of the last step and the last evaluation
        self.run = Run(setup, self.order.steps)
        self.learner = self.run.learner
        self.set_trainer_state(steps_done=0)

        # The user's environments and the recipe's new weights may both draw random numbers.
        seeds.seed_globals(self.runtime.device, self.config.seed)
        self.environments = setup.environments
        seeds.seed_globals(self.runtime.device, self.config.seed)
        assert self.job.module is not None
        self.recipe = self.job.module.Recipe(self.run, self.job.settings)
        if setup.held_out is not None and not hasattr(self.recipe, "evaluate"):
            raise InputError("recipe: there is held-out data, and the recipe has no `evaluate`")
        self.optimizer = self.learner.optimizer

        self._folder = os.path.abspath(Path(self.config.output_dir).expanduser())  # noqa: PTH100
        self.code: dict[str, list[str | None]] = {}  # hashes of the user's code, by config key
        for key, references in (self._functions() | {"recipe": [self.config.recipe]}).items():
            self.code[key] = [plugins.code_digest(reference, key) for reference in references]

    def _check_before_loading(self) -> None:
        optimizer_class(self.config.optimizer.name)
        if self.config.optimizer.in_backward and self.runtime.world_size > 1:
            raise InputError("optimizer.in_backward would step before the processes have added up their gradients")
        if self.config.model.shard and self.runtime.world_size == 1:
            raise InputError("model.shard needs several processes. Start them with torchrun")
        check_kind(self.setup.start, self.config.model, self.job.uses)

    def show_paths(self) -> None:
        """Print the fast paths that each model uses. A failed self-check has said so already."""
        for name, paths in self.setup.paths().items():
            console.note(f"{name}: {', '.join(paths)}")
        if self.runtime.device.type == "cuda" and not self.config.model.compile:
            console.note("the layers are uncompiled because model.compile is false. For a long run, set it to true")

    # Batches.

    def batch(self, step: int) -> Batch:
        return Batch(self.run.data.take(self.order[step]), self.runtime.device)

    def eval_chunks(self, rows: int) -> list[range]:
        """Return the pieces in which the recipe evaluates so many rows."""
        size = self.job.eval_rows or max(rows, 1)
        return [range(start, min(start + size, rows)) for start in range(0, rows, size)]

    def eval_batches(self) -> Iterator[Batch]:
        rows = self.setup.held_out
        if rows is not None:
            for chunk in self.eval_chunks(len(rows)):
                yield Batch(rows.take(chunk), self.runtime.device)

    def score_references(self) -> None:
        """Score the reference's rows, while the weights are the starting ones.

        That always begins at step 1, since a row's batch can change the last bit of its score.
        """
        eval_chunks = self.eval_chunks(len(self.setup.held_out or ()))
        for reference in self.run.references:
            steps = self.order.steps
            if not reference.also:  # later epochs then bring no new rows
                steps = min(steps, self.order.steps_for(1))
            batches = chain(map(self.batch, range(1, steps + 1)), self.eval_batches())
            reference.prepare(batches, steps + len(eval_chunks))

    # Steps.

    def set_trainer_state(self, steps_done: int) -> None:
        """Set the `trainer_state` that reward functions get."""
        epochs = self.order.epochs_in(steps_done)
        self.setup.trainer_state = TrainerState(steps_done, self.order.steps, epochs)

    def step(self, batch: Batch | None = None, lr_scale: float | None = None) -> Metrics:
        """Take the next step, and return its metrics. By default it has its own batch and rate."""
        run = self.run
        runtime = self.runtime
        self.set_trainer_state(steps_done=run.step)
        run.step += 1
        if batch is None:
            batch = self.batch(run.step)
        if lr_scale is None:
            lr_scale = schedule(self.config.optimizer, run.step, self.order.steps)
        self.optimizer.scale_rates(lr_scale)

        # All randomness follows from the seed and the step, so a resume needs no generator's state.
        seeds.seed_globals(runtime.device, self.config.seed, run.step, seeds.Stream.GLOBALS_IN_STEP)
        for sampler in run.samplers:
            sampler.begin(run.step)

        tokens_before = self.learner.tokens
        start = runtime.clock()
        with runtime.step() as phases:
            metrics = {name: float(value) for name, value in self.recipe.step(batch).items()}
            peak_memory = runtime.peak_memory()
        seconds = runtime.clock() - start

        metrics["lr"] = self.config.optimizer.lr * lr_scale
        metrics["step_seconds"] = seconds
        metrics["tokens_per_second"] = (self.learner.tokens - tokens_before) / seconds
        metrics["peak_memory_gb"] = peak_memory / memory.GB
        for phase, spent in phases.items():
            metrics[f"time/{phase}"] = spent
        self.metrics = _of_evaluation(self.metrics) | metrics
        return metrics

    def samples(self) -> list[dict[str, Any]]:
        """Return the samples to log of the last step or evaluation."""
        return list(chain.from_iterable(sampler.samples for sampler in self.run.samplers))

    def replace_evaluation(self, metrics: Metrics) -> None:
        """Make these the metrics of the last evaluation."""
        earlier = _of_evaluation(self.metrics)
        self.metrics = {name: x for name, x in self.metrics.items() if name not in earlier} | metrics

    # What is saved. A checkpoint has the description and the state in one JSON file, and a folder
    # for each part that holds tensors.

    def _functions(self) -> dict[str, list[str]]:
        """Return the references to the user's rewards, tools, environment and agent, by config key."""
        functions = {}
        for name, reward in self.config.rewards.items():
            if reward.function:
                functions[f"rewards.{name}.function"] = [reward.function]
        if self.config.rollout.tools:
            functions["rollout.tools"] = list(self.config.rollout.tools)
        if self.config.rollout.environment:
            functions["rollout.environment"] = [self.config.rollout.environment]
        if self.config.rollout.agent:
            functions["rollout.agent"] = [self.config.rollout.agent]
        return functions

    def _identity(self) -> dict[str, str]:
        """Return what must be the same on a resume, by config key."""
        identity = {"data.path": self.run.data.fingerprint} | self.setup.fingerprints
        for key, references in self._functions().items():
            # Only their names count, since their code may be mended.
            identity[key] = " ".join(re.split("[:.]", each)[-1] for each in references)
        if self.run.samplers:
            return identity
        # The rewards of a recipe that samples nothing only evaluate.
        return {key: value for key, value in identity.items() if not key.startswith("rewards.")}

    def held_out_description(self) -> dict[str, Any] | None:
        rows = self.setup.held_out
        if rows is None:
            return None
        return {
            "rows": len(rows),
            "tokens": rows.fingerprint,
            "columns": rows.context_fingerprint,
            "temperature": self.config.eval.temperature if self.run.samplers else None,
        }

    def description(self) -> dict[str, Any]:
        """Return what the run is, as opposed to how far it has got."""
        return {
            "versions": versions(),
            "config": self.job.tree(),
            "paths": self.job.paths(),
            "folder": self._folder,
            "identity": self._identity(),
            "columns": self.run.data.context_fingerprint,
            "code": self.code,
            "held_out": self.held_out_description(),
            "chat": self.setup.is_chat,
            "images": any(network.tower for network in self.learner.networks.values()),
            "tools": self.setup.tools,
            **self.setup.origin.state_dict(),
        }

    def tensor_parts(self) -> dict[str, Any]:
        return {**self.learner.trained, "optimizer": self.optimizer}

    def _sizes(self) -> list[BatchSize]:
        return [self.learner.size, self.setup.rollout_size]

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.run.step,
            "metrics": dict(self.metrics),
            "recipe": _json_copy(self.run.state),
            **self.order.state_dict(),
            **self.learner.state_dict(),
            **self.early_stopping.state_dict(),
            "sizes": {size.key: size.state_dict() for size in self._sizes()},
        }

    def load_sizes(self, state: dict[str, Any]) -> None:
        """Take the saved batch sizes early, so that the reference is rounded as it was."""
        for size in self._sizes():
            size.load_state_dict(state["sizes"][size.key])
        self.learner.load_activations(state)

    def load_part(self, name: str, checkpoint: Path, state: dict[str, Any]) -> None:
        try:
            self.tensor_parts()[name].load(checkpoint / name)
        except KeyError as error:
            saved_under = state["versions"]
            raise InputError(f"{checkpoint} has no weight named {error}. It was saved under {saved_under}") from error

    def load(self, checkpoint: Path, state: dict[str, Any]) -> None:
        for name in self.tensor_parts():
            self.load_part(name, checkpoint, state)
        self.run.step = state["step"]
        self.run.state.update(state["recipe"])
        self.metrics = state["metrics"]
        for part in self.order, self.learner, self.early_stopping:
            part.load_state_dict(state)


def _of_evaluation(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if name.startswith("eval/")}


def _json_copy(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a recipe's state. One that would not come back the same is refused."""
    with contextlib.suppress(TypeError, ValueError):
        copied = json.loads(json.dumps(state))
        if copied == state:
            return copied
    raise MinirlError(f"run.state must hold only numbers, strings, lists and string-keyed dicts, not {state!r:.200}")
