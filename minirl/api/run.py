"""`minirl.run`: from a config to a finished run."""

import contextlib
import gc
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minirl import console, files, plugins, seeds
from minirl.api import publish
from minirl.api.inputs import Inputs
from minirl.config import Job, load
from minirl.config.overrides import Overrides, as_pairs
from minirl.data.splits import Splits
from minirl.errors import MinirlError, OutOfMemory
from minirl.eval import tables
from minirl.metrics import Metrics
from minirl.pins import Pins
from minirl.rollout.comparison import OFFLINE, Comparison
from minirl.runs import trackers
from minirl.runs.monitor import Monitor
from minirl.runs.run_folder import EARLIER, METRICS, RunFolder, is_evaluation, is_run, read_lines, read_record
from minirl.runtime import Runtime, is_out_of_memory
from minirl.train import resuming
from minirl.train.facade import Run
from minirl.train.loop import Loop
from minirl.train.measuring import Measuring
from minirl.train.trainer import Trainer, runtime_for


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
    """Train, or continue. `config` is a YAML file, a shipped name or a mapping.

    `overrides` are `key=value` strings, or a mapping, whose values may be functions.
    `data` and `eval_data` are each a `Dataset` or a list of rows. `model` is left as it is, and a copy is trained.
    """
    pairs, inputs = as_pairs(overrides), Inputs(data, eval_data, model, tokenizer)
    with plugins.temporary_imports():
        job = load(config, [*pairs, *inputs.overrides({})])
        with inputs.saved(job.config) as saved:
            result = train(load(config, [*pairs, *saved]) if saved else job)
    gc.collect()  # a run's parts refer to each other, and the next run should not find their weights in its way
    return result


def assemble(job: Job, runtime: Runtime, pins: Pins | None = None, trained_on: Splits | None = None) -> Trainer:
    return Trainer(
        job, runtime, pins or Pins(), lambda trainer: job.module.Recipe(Run(trainer), job.settings), trained_on
    )


def log_paths(trainer: Trainer) -> None:
    """One line for each model, with the fast paths that it uses. A self-check that refuses one prints its own line."""
    for name, paths in trainer.paths().items():
        console.note(f"{name}: {', '.join(paths)}")
    if trainer.runtime.device.type == "cuda" and not trainer.config.model.compile:
        console.note("the layers are uncompiled because model.compile is false. For a long run, set it to true")


def train(job: Job) -> RunResult:
    # Absolute, since a tool that has timed out runs on, and may change the working directory at any time.
    path = Path(job.config.output_dir).expanduser()
    runtime, folder = runtime_for(job.config), RunFolder(path.absolute() if job.config.rollout.timeout else path)
    try:
        with (
            console.unfailing(),
            explaining_memory(),
            seeds.preserved_globals(runtime.device),
            folder.locked() if runtime.rank == 0 else contextlib.nullcontext(),
        ):
            return _train(job, runtime, folder)
    except OSError as error:
        raise MinirlError(f"{error}. Saved checkpoints are whole: the same command continues from them") from error


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            "out of memory for the weights, gradients and optimizer. `minirl tune` says which settings would fit"
        ) from error


def _train(job: Job, runtime: Runtime, folder: RunFolder) -> RunResult:
    first = runtime.rank == 0
    trackers.check_names(job.config)
    checkpoint, saved = runtime.all_gather([folder.find_start(job.config.resume)] if first else [])[0]
    state = saved if checkpoint and saved else {}
    branched = bool(checkpoint and checkpoint.resolve() != folder.checkpoints.path(state["step"]).resolve())
    pins, changes = Pins.of(saved), resuming.Changes()
    if saved:
        asked = job.config
        job, changes = resuming.continued(job, saved, pins, folder, branch=branched)
        if (asked.model, asked.optimizer) != (job.config.model, job.config.optimizer):
            runtime = runtime_for(job.config)
    if branched:
        folder.record |= {"branch_step": state["step"], "branch_changes": changes}
    console.note(f"loading {job.config.model.name}")
    trainer = assemble(job, runtime, pins)
    job, config = trainer.job, trainer.config
    if saved:
        resuming.check_contents(trainer, saved, folder)
    measuring = Measuring(trainer)
    if state and not branched:
        ended = [publish.finished(trainer, folder, state, measuring.fingerprint())] if first else []
        if (metrics := runtime.all_gather(ended)[0]) is not None:
            if first:
                publish.show_finished(trainer, folder)
            return RunResult(folder.path, state["step"], metrics)
    console.note(
        f"{job.name}: to step {trainer.order.steps}, in batches of {min(config.train.batch_size, len(trainer.data))}, "
        f"on {runtime.device}{f' x {runtime.world_size}' if runtime.world_size > 1 else ''} in {runtime.precision}"
    )
    log_paths(trainer)
    if state:
        trainer.load_sizes(state)
    trainer.score_references()
    comparison, start, evaluation_due = _comparison(trainer), dict[str, tables.Measured](), False
    if checkpoint:
        start, evaluation_due = _resume(trainer, folder, checkpoint, state, measuring, changed=bool(changes))
    elif first:
        folder.begin(trainer.description() | {"code_changes": []}, None, 0, evaluation_due=False)

    step, monitor = trainer.progress.step, None
    if first:
        tracker = trackers.Tracker(config, job.tree(), folder.path, folder.record["id"], step)
        monitor = Monitor(folder, tracker, job.name, step, trainer.order.steps)
    with monitor.showing() if monitor else contextlib.nullcontext():
        loop = Loop(trainer, folder, monitor, saved_step=0 if branched else step)
        if not checkpoint:
            loop.log(_first_evaluation(trainer))
            _save_start_if_best(trainer, folder)
            start = measuring()  # after the first evaluation, whose samples it takes over
        loop.train(evaluation_due=evaluation_due)
        chosen = publish.take_best(trainer, folder)
        table = tables.records(config.output_dir, start, measuring(), chosen)
        compared = comparison.rows() if comparison else []
        if monitor:
            monitor.tracker.log_samples(trainer.progress.step, compared)
    if first:
        publish.publish(trainer, folder, chosen, compared, table, measuring.fingerprint())
    runtime.all_gather([None])  # no process returns before the models are there
    return RunResult(folder.path, trainer.progress.step, trainer.progress.metrics)


def _first_evaluation(trainer: Trainer) -> Metrics:
    if trainer.eval_data is None:
        return {}
    trainer.observe(metrics := trainer.evaluate())
    return metrics


def _save_start_if_best(trainer: Trainer, folder: RunFolder) -> None:
    """While the models have their starting weights."""
    runtime, checkpoints = trainer.runtime, folder.checkpoints
    lacking = is_run(folder.path) and not checkpoints.path(0).exists()
    if trainer.early_stopping.best_step == 0 and runtime.all_gather([lacking])[0]:
        state = trainer.description() | trainer.state_dict()
        checkpoints.save(0, trainer.tensor_parts(), state, is_main=runtime.rank == 0)


def _copy_checkpoint(source: Path, own: Path) -> None:
    """A branch publishes its best step from its own folder, where the run that it left cannot prune it."""
    if not own.exists():
        with files.write_folder(own) as copy:
            files.copy_folder(source / own.name, copy)


def _resume(
    trainer: Trainer, folder: RunFolder, checkpoint: Path, state: dict[str, Any], measuring: Measuring, *, changed: bool
) -> tuple[dict[str, tables.Measured], bool]:
    """Measure the starting model, and load the checkpoint. Also gives whether its step is still to be evaluated.

    If a branch has `changed` the settings, its evaluations cannot be compared with the earlier best.
    """
    step, history, runtime = state["step"], folder.history(checkpoint), trainer.runtime
    earlier = runtime.all_gather([read_record(history) if is_run(history) else state] if runtime.rank == 0 else [])[0]
    logs_stale, state_stale = (resuming.held_out_changed(trainer, each, state) for each in (earlier, state))
    anew = _first_evaluation(trainer) if logs_stale or state_stale else {}
    start = measuring()
    console.note(f"resuming from {checkpoint}")
    if state_stale:
        state = state | {"metrics": {name: x for name, x in state["metrics"].items() if not name.startswith("eval/")}}
    stopping = trainer.early_stopping
    stopping.load_state_dict(state)
    _save_start_if_best(trainer, folder)
    trainer.load(checkpoint, state)

    due, lost = state.get("evaluation_due", False) or logs_stale or state_stale, False
    if runtime.rank == 0:
        if (best := stopping.best_step) is not None:
            lost = changed or not (
                folder.checkpoints.path(best).exists()
                or checkpoint.with_name(folder.checkpoints.path(best).name).exists()
            )
            due = due or lost
        if step == trainer.order.steps:  # train.steps may have been lowered to a step that was never evaluated
            due = due or not any(is_evaluation(line) and line["step"] == step for line in read_lines(history / METRICS))
        description = trainer.description() | {"code_changes": resuming.code_changes(trainer, state, earlier)}
        # The record names the new rows only once the logs are free of the old ones' figures.
        pending: dict[str, Any] = {"held_out": {}} if logs_stale else {}
        folder.begin(description | pending, checkpoint, step, evaluation_due=due and not logs_stale)
        if logs_stale:
            data = earlier.get("config", {}).get("data", {})
            was = {key: data.get(key) for key in ("eval_path", "eval_split", "eval_limit")}
            folder.replace_evaluations([{"step": 0} | anew] if anew else [], was)
            folder.update_record(**description)
            console.note(f"the held-out rows or their temperature have changed. Older evaluations are in {EARLIER}")
        if best is not None and not lost:
            _copy_checkpoint(checkpoint.parent, folder.checkpoints.path(best))
    due, lost = runtime.all_gather([(due, lost)])[0]
    if lost:
        stopping.forget()
    return start, due


def _comparison(trainer: Trainer) -> Comparison | None:
    config, policy = trainer.config, trainer.models.policy
    if policy is None or not config.eval.samples:
        return None
    settings, rows, room = config.rollout, trainer.eval_data or trainer.data, trainer.max_length
    if not trainer.samplers:  # data.max_length bounds the rows that are trained on, and not what the model can say
        room = min(room + OFFLINE.max_new_tokens, trainer.context_length)
        settings = replace(OFFLINE, max_new_tokens=min(OFFLINE.max_new_tokens, room // 2))
    options = {"count": config.eval.samples, "max_length": room, "seed": config.seed}
    return Comparison(trainer.engine(policy), settings, rows, trainer.player, **options)
