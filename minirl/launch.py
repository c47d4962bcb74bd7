"""`minirl.run`: from a config to a finished run."""

import contextlib
import gc
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl import comparison, console, files
from minirl import config as configs
from minirl.card import model_card
from minirl.config import Job
from minirl.context import Run
from minirl.errors import InputError, MinirlError, OutOfMemory
from minirl.folder import COMPARISON, RunFolder
from minirl.loop import Loop, Recipe, seed_everything
from minirl.models import build
from minirl.monitor import Monitor
from minirl.report import write_report
from minirl.runtime import Runtime, is_out_of_memory
from minirl.tracking import Tracker


@dataclass(frozen=True)
class RunResult:
    output_dir: Path
    step: int
    metrics: dict[str, float]  # of the last step and the last evaluation


def run(config: str | os.PathLike | Mapping[str, Any], overrides: Iterable[str] = ()) -> RunResult:
    """Train, or continue. `config` is a YAML file, a shipped name or a mapping; each override is `key=value`."""
    result = train(configs.load(config, overrides))
    gc.collect()  # a run's parts refer to each other, and the next run should not find their weights in its way
    return result


def assemble(job: Job, runtime: Runtime, stack: contextlib.ExitStack) -> tuple[Run, Recipe]:
    """The data, the recipe and its models, as they are before step 1."""
    run = Run(job.config, job.rows, runtime)
    seed_everything(job.config.seed)
    recipe = job.module.Recipe(run, job.settings)
    for reference in run.references:
        stack.callback(reference.close)
    run.ready()
    return run, recipe


def say_paths(run: Run) -> None:
    """The self-checks have said why a faster one was refused."""
    for name, paths in run.paths().items():
        console.note(f"{name}: {', '.join(paths)}")
    if run.runtime.device.type == "cuda" and not run.config.model.compile:
        console.note("the layers are uncompiled because model.compile is false. For a long run, set it to true")


def train(job: Job) -> RunResult:
    try:
        with contextlib.ExitStack() as stack:
            return _train(job, stack)
    except OSError as error:
        raise MinirlError(f"{error}. Saved checkpoints are whole: the same command continues from them") from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            "out of memory for the weights, gradients and optimizer. `minirl tune` says which settings would fit"
        ) from error


def _train(job: Job, stack: contextlib.ExitStack) -> RunResult:
    config = job.config
    runtime, folder = Runtime.of(config), RunFolder(Path(config.output_dir).expanduser())
    first = runtime.rank == 0
    if first:
        stack.enter_context(folder.locked())
    start, earlier = runtime.gather([folder.find_start(config.resume)] if first else [])[0]
    if earlier:
        _refuse_changes(folder, _setting_changes(job, earlier["config"]))
    console.note(f"loading {config.model.name}")
    run, recipe = assemble(job, runtime, stack)
    description: dict[str, Any] = {
        "versions": run.versions,
        "config": job.tree(),
        "identity": run.identity,
        "chat": run.chat,
    }
    loop = Loop(run, recipe, folder, description)
    state = earlier if start else None
    if earlier:
        was, now = earlier["identity"], run.identity
        _refuse_changes(folder, [f"{key}: not what it was" for key in was | now if was.get(key) != now.get(key)])
    if state and state["step"] > loop.plan.steps:
        raise InputError(
            f"train.steps: {folder.path} is at step {state['step']}, beyond the {loop.plan.steps} asked for"
        )
    step = state["step"] if state else 0
    console.note(
        f"{job.name}: to step {loop.plan.steps}, in batches of {min(config.train.batch_size, len(run.data))}, "
        f"on {runtime.device}{f' x {runtime.world}' if runtime.world > 1 else ''} in {runtime.precision}"
    )
    say_paths(run)
    loop.prepare(state)
    prompts = comparison.prompts(run)
    compared = [{"prompt": example.source} for example in prompts]
    for row, text in zip(compared, comparison.completions(run, prompts), strict=True):
        row["before"] = text
    if start and state:
        loop.restore(start, state)
    if first:
        folder.begin(description, start, step, evaluation_due=loop.evaluation_due)
        tracker = Tracker(config.wandb, folder.path, folder.record["id"], description["config"])
        loop.monitor = Monitor(folder, tracker, job.name, step, loop.plan.steps)
    with loop.monitor.showing() if loop.monitor else contextlib.nullcontext():
        loop.train()
        for row, text in zip(compared, comparison.completions(run, prompts), strict=True):
            row["after"] = text
        if loop.monitor:
            loop.monitor.tracker.log_samples(run.step, compared)
    if first:
        _publish(loop, compared)
    runtime.gather([None])  # no process returns before the models are there
    return RunResult(folder.path, run.step, loop.metrics)


def _setting_changes(job: Job, saved: dict[str, Any]) -> list[str]:
    if (name := Path(saved["recipe"]).stem) != job.name:
        return [f"recipe: {name} -> {job.name}"]
    # Read again as a config, so that a key that is newer than the run counts with its default.
    was, now = configs.load(saved | {"recipe": job.config.recipe}).maths(), job.maths()
    return [
        f"{key}: {json.dumps(was.get(key))} -> {json.dumps(now.get(key))}"
        for key in was | now
        if was.get(key) != now.get(key)
    ]


def _refuse_changes(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"the run in {folder.record.get('branched_from', folder.path)} cannot go on, since its maths would change:"
            f"{listed}\nUndo that to continue it, or start a new run with another output_dir."
        )


def _publish(loop: Loop, compared: list[dict[str, Any]]) -> None:
    run, folder = loop.run, loop.folder
    console.note("writing the final models and the report")
    for name in run.parts:
        # transformers cannot load a classifier's head from beside an adapter, so a reward model is merged.
        merge = name == "reward" and run.config.model.lora.rank > 0
        with folder.publishing(name, run.step, copy=not merge) as final:
            if merge:
                build.merge(run.source(str(folder.checkpoints.path(run.step) / name), "model.name"), final)
            card = model_card(name, loop.description["config"], run.step, len(run.data), loop.metrics)
            (final / "README.md").write_text(card, "utf-8")
    folder.note(published=run.step)
    files.write_json(folder.path / COMPARISON, compared)
    write_report([folder.path], folder.path / "report.html")
    comparison.show(compared)
    if (best := loop.best.step) is not None:
        place = folder.checkpoints.path(best) if best else "the model that the run started from"
        console.show(f"best:   {place} ({run.config.eval.best} {loop.best.record['value']:.4g})")
    console.show(f"report: {folder.path / 'report.html'}")
    console.show(f"model:  {folder.path / next(iter(run.parts))}")
