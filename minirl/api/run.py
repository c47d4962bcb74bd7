"""`minirl.run`: open a run's folder, put the run together, train it, and publish the result."""

import contextlib
import gc
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl import console, plugins, seeds
from minirl.allocation import explaining_memory
from minirl.api import publish
from minirl.api.inputs import Inputs
from minirl.config import Job
from minirl.config.overrides import Overrides, as_pairs
from minirl.engine.generator import Generator
from minirl.errors import MinirlError
from minirl.eval import tables
from minirl.eval.evaluator import Evaluator, side_by_side
from minirl.runs import trackers
from minirl.runs.monitor import Monitor
from minirl.runs.store import RunStore, StartingPoint, load_job, origin_of
from minirl.runtime import Runtime, explaining_lost_processes
from minirl.train import resume
from minirl.train.loop import Loop, save_start_if_best
from minirl.train.setup import Setup, runtime_for
from minirl.train.trainer import Trainer


@dataclass(frozen=True)
class RunResult:
    output_dir: Path
    step: int
    metrics: dict[str, float]  # of the last step and the last evaluation


def run(
    config: str | os.PathLike | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    data: Any = None,
    eval_data: Any = None,
    model: Any = None,
    tokenizer: Any = None,
) -> RunResult:
    """Train, or continue a run. `config` is a YAML file, a shipped config's name or a mapping.

    `overrides` are `key=value` strings, or a mapping, whose values may be functions. `data` and
    `eval_data` are each a `Dataset` or a list of rows. `model` is left as it is, and a copy is
    trained.
    """
    pairs = as_pairs(overrides)
    inputs = Inputs(data, eval_data, model, tokenizer)
    with plugins.temporary_imports():
        job = load_job(config, [*pairs, *inputs.overrides({})])
        with inputs.saved(job.config) as saved_inputs:
            if saved_inputs:
                job = load_job(config, [*pairs, *saved_inputs])
            result = train(job)
    # A run's parts refer to each other, and the next run should not find their weights in its way.
    gc.collect()
    return result


def train(job: Job, *, generator: Generator | None = None) -> RunResult:
    """Run a job to its end. A `generator` takes the place of the sampling engine."""
    runtime = runtime_for(job.config)
    path = Path(job.config.output_dir).expanduser()
    if job.config.rollout.timeout:  # a tool that has timed out runs on, and may change directory
        path = path.absolute()
    store = RunStore(path)
    try:
        with (
            console.unfailing(),
            explaining_memory(),
            explaining_lost_processes(),
            seeds.preserved_globals(runtime.device),
            store.locked() if runtime.is_first else contextlib.nullcontext(),
        ):
            trackers.check_names(job.config)
            start = runtime.from_first(lambda: store.starting_point(job.config.resume))
            trainer, changes = _load_trainer(job, runtime, start, generator)
            if start.is_branch:
                store.record |= {"branch_step": start.step, "branch_changes": changes}
            return _train(trainer, store, start, settings_changed=bool(changes))
    except OSError as error:
        raise MinirlError(f"{error}. Saved checkpoints are whole: the same command continues from them") from error


def _load_trainer(
    job: Job, runtime: Runtime, start: StartingPoint, generator: Generator | None
) -> tuple[Trainer, resume.Changes]:
    """Return the trainer as it is before step 1, and the settings that a branch has changed."""
    origin = origin_of(start.state)
    changes: resume.Changes = {}
    if start.state:
        asked = job.config
        job, changes = resume.continued(job, start, origin)
        if (asked.model, asked.optimizer) != (job.config.model, job.config.optimizer):
            runtime = runtime_for(job.config)  # a kept value may mean another precision
    console.note(f"loading {job.config.model.name}")
    trainer = Trainer(Setup(job, origin, runtime, generator=generator))
    if start.state:
        resume.check_contents(trainer, start)
    return trainer, changes


def _train(trainer: Trainer, store: RunStore, start: StartingPoint, *, settings_changed: bool) -> RunResult:
    runtime = trainer.runtime
    evaluator = Evaluator(trainer)
    resumes_in_place = start.checkpoint is not None and not start.is_branch
    if resumes_in_place:
        metrics = runtime.from_first(lambda: publish.show_if_finished(trainer, evaluator, store, start.state))
        if metrics is not None:
            return RunResult(store.path, start.step, metrics)
    _announce(trainer)

    # Until `resume.restore`, the models have their starting weights, even on a resume.
    if start.checkpoint:
        trainer.load_sizes(start.state)
    trainer.score_references()
    samples_before = evaluator.sample()
    evaluation_due = False
    if start.checkpoint:
        before, evaluation_due = resume.restore(trainer, evaluator, store, start, settings_changed=settings_changed)
    elif runtime.is_first:
        store.begin(start, trainer.description() | {"code_changes": []})

    monitor = None
    if runtime.is_first:
        monitor = Monitor(store, trainer.job, start.step, trainer.order.steps)
    with monitor or contextlib.nullcontext():
        if not start.checkpoint:
            first_evaluation = evaluator.evaluate() if trainer.setup.held_out else None
            if monitor and first_evaluation and first_evaluation.metrics:
                monitor.log(0, first_evaluation.metrics, first_evaluation.samples)
            save_start_if_best(trainer, store)
            before = evaluator.measure(first_evaluation)

        loop = Loop(trainer, evaluator, store, monitor)
        saved_step = start.step if resumes_in_place else 0
        loop.train(saved_step=saved_step, evaluation_due=evaluation_due)

        chosen = publish.take_best(trainer, store)
        has_last_weights = chosen in (None, trainer.run.step)
        after = evaluator.measure(loop.evaluation if has_last_weights else None)
        verdicts = tables.records(trainer.config.output_dir, before, after, chosen)
        comparison = side_by_side(samples_before, evaluator.sample())
        if monitor:
            monitor.tracker.log_samples(trainer.run.step, comparison)

    # No process returns before the models are there.
    runtime.from_first(lambda: publish.publish(trainer, evaluator, store, chosen, verdicts, comparison))
    return RunResult(store.path, trainer.run.step, trainer.metrics)


def _announce(trainer: Trainer) -> None:
    runtime = trainer.runtime
    batch_size = min(trainer.config.train.batch_size, len(trainer.run.data))
    devices = str(runtime.device)
    if runtime.world_size > 1:
        devices += f" x {runtime.world_size}"
    console.note(
        f"{trainer.job.name}: to step {trainer.order.steps}, in batches of {batch_size}, "
        f"on {devices} in {runtime.precision}"
    )
    trainer.show_paths()
