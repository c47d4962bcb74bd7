"""What has changed since a run was saved. It may go on only if its maths stays the same, or as a branch."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from minirl import config, console
from minirl.config import Job, schema, secrets
from minirl.config.overrides import literal
from minirl.config.parsing import scalar
from minirl.config.settings import Config
from minirl.errors import InputError
from minirl.files import shipped_recipes
from minirl.pins import Pins
from minirl.runs.former_models import source_class
from minirl.runs.run_folder import RunFolder
from minirl.train.lengths import with_lengths
from minirl.train.trainer import Trainer

Changes = dict[str, list[Any]]  # by key: what it was, and what it is

# Each command says these anew: where and how long to run, who hears of it, and whose code may run.
_NEVER_KEPT = re.compile(
    r"output_dir|resume|device|model\.(shard|trust_remote_code)|train\.epochs|(wandb|profile|eval\.sets)\..*|.*\.args"
)
_BRANCH_MAY_CHANGE = re.compile(
    r"optimizer\.(lr|schedule|warmup_\w+)|train\.batch_size|rollout\..*|rewards\..*\.weight"
)


def continued(job: Job, saved: dict[str, Any], pins: Pins, folder: RunFolder, *, branch: bool) -> tuple[Job, Changes]:
    """Return the job as it goes on from what is `saved`, and what a `branch` changes. No weights are loaded yet."""
    if (name := Path(saved["config"]["recipe"]).stem) != job.name:
        _refuse(folder, [f"recipe: {name} -> {job.name}"])
    earlier = saved_job(saved["config"] | {"recipe": job.config.recipe})
    job = with_published_models(job, saved["identity"], pins)
    job = _with_earlier_types(job, earlier) if pins.format_2 else job
    if branch:  # it may name another shipped config, and then means all that it sets
        job = replace(job, set_by=dict.fromkeys(job.given, "user"))
    job = _with_kept_values(job, earlier, pins)
    changes = _changes(earlier, job)
    refused = {key: values for key, values in changes.items() if not _branch_may_change(key, earlier, job)}
    listed = [
        f"{key}: {json.dumps(was)} -> {json.dumps(now)}" for key, (was, now) in (refused if branch else changes).items()
    ]
    as_branch = ", or branch with resume=RUN/checkpoints/step-N and a new output_dir" * (not branch and not refused)
    _refuse(folder, listed, as_branch)
    if "train.batch_size" in changes:
        pins.batch_sizes.append([saved["step"], earlier.config.train.batch_size])
    return job, changes


def saved_job(tree: dict[str, Any]) -> Job:
    """Read again as a config. A key that is newer than the run has the value that it had `formerly`, or its default."""
    try:
        job = config.load(tree)
    except InputError:  # a secret may be in another variable by now
        job = config.load(tree, environment=False)
    former = {key: rule.formerly for key, (_, rule, _) in _keys(job) if rule.formerly is not None}
    return job.changed({key: former[key] for key in former.keys() - job.given if key.partition(".")[0] in tree})


def _keys(job: Job) -> list[tuple[str, schema.Key]]:
    return [*schema.keys(Config), *schema.keys(type(job.settings), f"{job.name}.")]


def with_published_models(job: Job, identity: dict[str, str], pins: Pins) -> Job:
    """Return the job with the models that it began with, where the runs that made them have since renamed them."""
    renamed = {}
    for key, fingerprint in identity.items():
        if key in job.given and key != "data.path" and isinstance(name := job.value(key), str):
            source = source_class(pins)(name, key, job.config.model.trust_remote_code, pins=pins)
            if source.renamed() and (found := source.having(fingerprint)) and found.name != name:
                console.note(f"{key}: the model that the run began with is now {found.name}")
                renamed[key] = found.name
    return job.changed(renamed)


def _with_kept_values(job: Job, earlier: Job, pins: Pins) -> Job:
    """A key that the user does not set keeps its value, whatever its default or a shipped config has become."""
    kept = {key: earlier.value(key) for key in _keepable(job) if key in earlier.given}
    if not kept.get("optimizer.name", "adamw").isidentifier():
        del kept["optimizer.name"]  # it names code to import
    kept = {
        key: value
        for key, value in kept.items()
        if not _is_fetched(key, earlier) and not secrets.is_credential(tuple(key.split(".")), value)
    }
    fresh = with_lengths(job, pins)
    if unusual := [f"{key}={json.dumps(value)}" for key, value in kept.items() if value != fresh.value(key)]:
        console.note(f"you have not set these, so they stay as they were: {' '.join(unusual)}")
    return with_lengths(job.changed(kept), pins)


def _keepable(job: Job) -> Iterator[str]:
    """Yield the keys that the user has left unset and that a run can keep.

    Those are not paths, and not what a config switches on by setting it, such as `eval.best`.
    """
    for pattern, (_, rule, default) in _keys(job):
        if rule.path or _NEVER_KEPT.fullmatch(pattern) or (not rule.maths and default in (None, [], {})):
            continue
        keys = [pattern.replace("NAME", name) for name in job.config.rewards] if ".NAME." in pattern else [pattern]
        users_own = set(filter(job.set_by_user, job.given)) if rule.maths else job.given
        yield from (key for key in keys if key not in users_own)


def _with_earlier_types(job: Job, earlier: Job) -> Job:
    """Before format 3, `no` in `args` was text, and `'007'` or a variable's value a number. A run keeps those."""

    def readings(value: Any) -> set[Any]:
        if not isinstance(value, str):
            return {value}
        return {value, scalar(value), scalar(value.lstrip("0"))}

    was, kept = schema.leaves(earlier.tree()), {}
    for path, now in schema.leaves(job.tree()).items():
        untyped = {"args", "chat_template_kwargs"} & {*path[:-1]} or path[0] == job.name
        if untyped and path in was and type(now) is not type(was[path]) and readings(now) & readings(was[path]):
            kept[".".join(path)] = literal(was[path]) if isinstance(was[path], str) else was[path]
    references = dict(job.references)
    for path, value in schema.leaves(replace(job, references={}).tree()).items():
        if "args" in path[:-1] and path in references and isinstance(value, str) and scalar(value) != value:
            kept[".".join(path)] = scalar(value)
            references[path] = f"${{oc.decode:{references[path]}}}"
    return replace(job.changed(kept), references=references)


def _is_fetched(key: str, job: Job) -> bool:
    """Whether the value, or a part of it, comes from an environment variable."""
    return any(all(a == b for a, b in zip(key.split("."), path, strict=False)) for path in job.references)


def _changes(earlier: Job, job: Job) -> Changes:
    """A key to a service may be replaced by another. What may be one is not shown."""
    was, now = earlier.fixed_settings(), job.fixed_settings()
    changes = {}
    for key in (key for key in was | now if was.get(key) != now.get(key)):
        path, values = tuple(key.split(".")), [was.get(key), now.get(key)]
        fetched = _is_fetched(key, earlier) or _is_fetched(key, job)
        if key in was and key in job.given and (fetched or secrets.is_credential(path, values[0], surely=True)):
            continue
        hidden = fetched or any(secrets.is_credential(path, value) for value in values)
        changes[key] = [secrets.HIDDEN if hidden and value is not None else value for value in values]
    return changes


def _branch_may_change(key: str, earlier: Job, job: Job) -> bool:
    """A recipe's own settings may change, unless it would then train other models."""
    trained = [(each.uses.policy, each.uses.reward_model, bool(each.uses.critic)) for each in (earlier, job)]
    return trained[0] == trained[1] if key.startswith(f"{job.name}.") else bool(_BRANCH_MAY_CHANGE.fullmatch(key))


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


def _refuse(folder: RunFolder, changes: list[str], advice: str = "") -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        anew = "another output_dir" + " and no resume" * ("branched_from" in folder.record)
        raise InputError(
            f"the run in {folder.record.get('branched_from', folder.path)} cannot go on, as its results would change:"
            f"{listed}\nUndo that to continue it{advice}, or start a new run with {anew}."
        )
