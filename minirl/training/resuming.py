"""What has changed since a run was saved. It may go on only if its maths stays the same."""

import json
from pathlib import Path
from typing import Any

from minirl import config
from minirl.config import Job
from minirl.core import console
from minirl.core.errors import InputError
from minirl.core.paths import shipped_recipes
from minirl.outputs.run_folder import RunFolder
from minirl.training.trainer import Trainer


def check_settings(job: Job, saved: dict[str, Any], folder: RunFolder) -> None:
    """Before anything is loaded."""
    if (name := Path(saved["config"]["recipe"]).stem) != job.name:
        _refuse(folder, [f"recipe: {name} -> {job.name}"])
    # Read again as a config, so that a key that is newer than the run counts with its default.
    was, now = config.load(saved["config"] | {"recipe": job.config.recipe}).maths(), job.maths()
    changed = [key for key in was | now if was.get(key) != now.get(key)]
    _refuse(folder, [f"{key}: {json.dumps(was.get(key))} -> {json.dumps(now.get(key))}" for key in changed])


def check_contents(trainer: Trainer, saved: dict[str, Any], folder: RunFolder) -> None:
    """The data and the models, by their fingerprints."""
    description = trainer.description()
    was, now = saved["identity"], description["identity"]
    detail = {"data.path": ". Its rows, their tokens or the sources' weights differ"}
    changes = [f"{key}: not what it was{detail.get(key, '')}" for key in was | now if was.get(key) != now.get(key)]
    if "pins" not in saved and trainer.pins.commits and was.get("model.name") != now.get("model.name"):
        changes.append(
            "If the model has a new commit on the hub, set model.revision to the one that the run began with"
        )
    # A recipe of the user's own may read any column, whether or not it says so in `uses`.
    own_recipe = trainer.config.recipe not in shipped_recipes()
    if own_recipe and not changes and saved.get("columns", description["columns"]) != description["columns"]:
        changes.append("data.path: a column that the recipe can read is not what it was")
    _refuse(folder, changes)
    if (step := saved.get("step", 0)) > trainer.order.steps:
        raise InputError(f"train.steps: {folder.path} is at step {step}, beyond the {trainer.order.steps} asked for")


def held_out_changed(trainer: Trainer, record: dict[str, Any], state: dict[str, Any]) -> bool:
    """Since the `record` of a run or a checkpoint was written. `state` is the checkpoint's."""
    if "held_out" in record:
        return record["held_out"] != trainer.description()["held_out"]
    # Format 1 noted only the rows' tokens.
    return state["best"]["of"][2] != trainer.early_stopping.record["of"][2]


def code_changes(trainer: Trainer, state: dict[str, Any], earlier: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that the `earlier` record lists before the checkpoint, and those since, of which the user is told."""
    was, step = state.get("code", {}), state["step"]
    changes = [change for change in earlier.get("code_changes", ()) if change["step"] < step]
    for key in (key for key, code in trainer.code.items() if was.get(key, code) != code):
        console.warn(f"the code of {key} has changed since step {step}. The run goes on, and its report marks the step")
        changes.append({"step": step, "key": key})
    return changes


def _refuse(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"the run in {folder.record.get('branched_from', folder.path)} cannot go on, as its results would change:"
            f"{listed}\nUndo that to continue it, or start a new run with another output_dir."
        )
