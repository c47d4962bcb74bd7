"""Continuing a saved run. It may go on only if its results stay the same, or else as a branch."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minirl import config, console
from minirl.config import Job, schema, secrets
from minirl.config.job import Uses
from minirl.config.settings import Config
from minirl.errors import InputError
from minirl.eval.evaluator import Evaluator
from minirl.eval.tables import Measured
from minirl.files import shipped_recipes
from minirl.runs.checkpoints import Checkpoints
from minirl.runs.record import Origin
from minirl.runs.store import RunStore, StartingPoint
from minirl.train.loop import save_start_if_best
from minirl.train.setup import with_lengths
from minirl.train.trainer import Trainer

Changes = dict[str, list[Any]]  # by key: what it was, and what it is

# Each command says these anew: where and how long to run, who hears of it, and whose code may run.
_NEVER_KEPT = re.compile(
    r"output_dir|resume|device|model\.(shard|trust_remote_code)|train\.epochs|(wandb|profile|eval\.sets)\..*|.*\.args"
)
_BRANCH_MAY_CHANGE = re.compile(
    r"optimizer\.(lr|schedule|warmup_\w+)|train\.batch_size|rollout\..*|rewards\..*\.weight"
)


# Before anything is loaded: the settings.


def continued(job: Job, start: StartingPoint, origin: Origin) -> tuple[Job, Changes]:
    """Return the job as it goes on from what is saved, and the settings that a branch changes."""
    saved = start.state
    saved_recipe = Path(saved["config"]["recipe"]).stem
    if saved_recipe != job.name:
        _refuse(start, [f"recipe: {saved_recipe} -> {job.name}"])
    earlier = saved_job(saved["config"] | {"recipe": job.config.recipe})
    job = with_renamed_models(job, saved["identity"], origin)
    job = origin.with_earlier_types(job, earlier)
    job = _with_kept_values(job, earlier, origin, is_branch=start.is_branch)

    changes = _changes(earlier, job)
    beyond_a_branch = {key: change for key, change in changes.items() if not _branch_may_change(key, earlier, job)}
    refused = beyond_a_branch if start.is_branch else changes
    lines = [f"{key}: {json.dumps(was)} -> {json.dumps(now)}" for key, (was, now) in refused.items()]
    advice = "" if beyond_a_branch else ", or branch with resume=RUN/checkpoints/step-N and a new output_dir"
    _refuse(start, lines, advice)
    if "train.batch_size" in changes:
        origin.pins.batch_sizes.append([saved["step"], earlier.config.train.batch_size])
    return job, changes


def saved_job(tree: dict[str, Any]) -> Job:
    """Return a saved config as a job. A key that was added since has its `formerly` value."""
    try:
        job = config.load(tree)
    except InputError:  # a secret may be in another variable by now
        job = config.load(tree, environment=False)
    former_values = {}
    for key, (_, rule, _) in _keys(job):
        section = key.partition(".")[0]
        if rule.formerly is not None and key not in job.given and section in tree:
            former_values[key] = rule.formerly
    return job.changed(former_values)


def _keys(job: Job) -> list[tuple[str, schema.Key]]:
    return [*schema.keys(Config), *schema.keys(type(job.settings), f"{job.name}.")]


def with_renamed_models(job: Job, identity: dict[str, str], origin: Origin) -> Job:
    """Return the job with the models that it began with, if other runs have renamed them since."""
    renamed = {}
    for key, fingerprint in identity.items():
        name = job.value(key) if key in job.given and key != "data.path" else None
        if not isinstance(name, str):
            continue
        source = origin.source(name, key, job.config.model.trust_remote_code)
        found = source.having(fingerprint) if source.renamed() else None
        if found and found.name != name:
            console.note(f"{key}: the model that the run began with is now {found.name}")
            renamed[key] = found.name
    return job.changed(renamed)


def _with_kept_values(job: Job, earlier: Job, origin: Origin, *, is_branch: bool) -> Job:
    """Return the job with the saved value of each key that the user has left unset.

    The same command then continues a run, whatever a default or a shipped config has become.
    """
    kept = {}
    for key in _unset_keys(job, is_branch=is_branch):
        if key not in earlier.given:
            continue
        value = earlier.value(key)
        names_code = key == "optimizer.name" and not value.isidentifier()
        is_secret = _is_from_environment(key, earlier) or secrets.is_credential(tuple(key.split(".")), value)
        if not names_code and not is_secret:
            kept[key] = value

    start = origin.start(job.config.model)
    fresh = with_lengths(job, start)
    unusual = [f"{key}={json.dumps(value)}" for key, value in kept.items() if value != fresh.value(key)]
    if unusual:
        console.note(f"you have not set these, so they stay as they were: {' '.join(unusual)}")
    return with_lengths(job.changed(kept), start)


def _unset_keys(job: Job, *, is_branch: bool) -> Iterator[str]:
    """Yield the keys that the user has left unset and that a run can keep."""
    for pattern, (_, rule, default) in _keys(job):
        is_switch = not rule.maths and default in (None, [], {})  # set to turn something on, as `eval.best`
        if rule.path or is_switch or _NEVER_KEPT.fullmatch(pattern):
            continue
        keys = [pattern]
        if ".NAME." in pattern:
            keys = [pattern.replace("NAME", name) for name in job.config.rewards]
        for key in keys:
            # A shipped config may have changed since, so its values count only in a branch.
            is_set = job.set_by_user(key) if rule.maths and not is_branch else key in job.given
            if not is_set:
                yield key


def _is_from_environment(key: str, job: Job) -> bool:
    """Return whether the value, or a part of it, comes from an environment variable."""
    path = tuple(key.split("."))
    return any(path[: len(other)] == other[: len(path)] for other in job.references)


def _changes(earlier: Job, job: Job) -> Changes:
    """Return the fixed settings that differ. A credential may be replaced, and is not shown."""
    was = earlier.fixed_settings()
    now = job.fixed_settings()
    changes = {}
    for key in was | now:
        values = [was.get(key), now.get(key)]
        if values[0] == values[1]:
            continue
        path = tuple(key.split("."))
        from_environment = _is_from_environment(key, earlier) or _is_from_environment(key, job)
        is_credential = from_environment or secrets.is_credential(path, values[0], surely=True)
        if is_credential and key in was and key in job.given:
            continue
        if from_environment or any(secrets.is_credential(path, value) for value in values):
            values = [None if value is None else secrets.HIDDEN for value in values]
        changes[key] = values
    return changes


def _branch_may_change(key: str, earlier: Job, job: Job) -> bool:
    if not key.startswith(f"{job.name}."):
        return bool(_BRANCH_MAY_CHANGE.fullmatch(key))

    # A recipe's own settings may change, unless it would then train other models.
    def trained_models(uses: Uses) -> tuple[bool, ...]:
        return uses.policy, uses.reward_model, bool(uses.critic)

    return trained_models(earlier.uses) == trained_models(job.uses)


def _refuse(start: StartingPoint, changes: list[str], advice: str = "") -> None:
    if not changes:
        return
    listed = "".join(f"\n  {change}" for change in changes)
    anew = "another output_dir and no resume" if start.branched_from else "another output_dir"
    raise InputError(
        f"the run in {start.branched_from or start.folder} cannot go on, as its results would change:"
        f"{listed}\nUndo that to continue it{advice}, or start a new run with {anew}."
    )


# Once the data and the models are loaded: their contents.


def check_contents(trainer: Trainer, start: StartingPoint) -> None:
    """Refuse to go on with other data or other models, which are known by their fingerprints."""
    saved = start.state
    description = trainer.description()
    was = saved["identity"]
    now = description["identity"]
    changed = [key for key in was | now if was.get(key) != now.get(key)]
    details = {"data.path": ". Its rows, their tokens or the sources' weights differ"}
    lines = [f"{key}: not what it was{details.get(key, '')}" for key in changed]

    if "model.name" in changed and description["pins"]["commits"] and not saved["pins"]["commits"]:
        lines.append("If the model has a new commit on the hub, set model.revision to the one that the run began with")
    # A recipe of the user's own may read any column, whether or not it says so in `uses`.
    is_own_recipe = trainer.config.recipe not in shipped_recipes()
    if is_own_recipe and not lines and saved["columns"] not in (None, description["columns"]):
        lines.append("data.path: a column that the recipe can read is not what it was")
    _refuse(start, lines)

    step = saved.get("step", 0)
    if step > trainer.order.steps:
        raise InputError(f"train.steps: {start.folder} is at step {step}, beyond the {trainer.order.steps} asked for")


def held_out_changed(trainer: Trainer, saved: dict[str, Any] | None) -> bool:
    """Return whether the held-out rows or their temperature differ from those that were `saved`."""
    now = trainer.held_out_description()
    if saved and now:
        return any(now[key] != value for key, value in saved.items())
    return saved != now


def code_changes(trainer: Trainer, start: StartingPoint) -> list[dict[str, Any]]:
    """Return the steps at which the user's code has changed, and warn if this is one of them."""
    step = start.state["step"]
    changes = [change for change in start.history.get("code_changes", ()) if change["step"] < step]
    for key, digests in trainer.code.items():
        if start.state["code"].get(key, digests) != digests:
            console.warn(
                f"the code of {key} has changed since step {step}. The run goes on, and its report marks the step"
            )
            changes.append({"step": step, "key": key})
    return changes


# Once all agrees: the checkpoint.


def restore(
    trainer: Trainer, evaluator: Evaluator, store: RunStore, start: StartingPoint, *, settings_changed: bool
) -> tuple[dict[str, Measured], bool]:
    """Measure the starting model, load the checkpoint, and begin the run's folder from it.

    Return those measurements, and whether the checkpoint's step has yet to be evaluated.
    """
    assert start.checkpoint is not None
    runtime = trainer.runtime
    state = start.state
    # The two differ if the run was stopped after a change of rows, before its next checkpoint.
    logs_are_stale = held_out_changed(trainer, start.history["held_out"])
    state_is_stale = held_out_changed(trainer, state["held_out"])
    is_stale = logs_are_stale or state_is_stale
    first_evaluation = evaluator.evaluate() if is_stale and trainer.setup.held_out else None
    before = evaluator.measure(first_evaluation)

    console.note(f"resuming from {start.checkpoint}")
    trainer.early_stopping.load_state_dict(state)
    save_start_if_best(trainer, store)
    trainer.load(start.checkpoint, state)
    if state_is_stale:
        trainer.replace_evaluation({})

    # The best step counts only if its checkpoint is there, and no branch has changed the settings.
    best = trainer.early_stopping.best_step
    saved = Checkpoints(start.checkpoint.parent)
    best_is_lost = False
    if best is not None:
        places = store.checkpoints.path(best), saved.path(best)
        is_there = runtime.from_first(lambda: any(place.exists() for place in places))
        best_is_lost = settings_changed or not is_there
    if best_is_lost:
        trainer.early_stopping.forget()

    evaluation_due = state.get("evaluation_due") or is_stale or best_is_lost
    if not evaluation_due and start.step == trainer.order.steps:
        # train.steps may have been lowered to a step that was never evaluated.
        evaluation_due = not runtime.from_first(lambda: store.was_evaluated(start))

    def begin() -> None:
        description = trainer.description() | {"code_changes": code_changes(trainer, start)}
        new_evaluations = None
        if logs_are_stale:
            metrics = first_evaluation.metrics if first_evaluation else {}
            new_evaluations = [{"step": 0, **metrics}] if metrics else []
            console.note(
                "the held-out rows or their temperature have changed. "
                "The logs with the older evaluations are kept as metrics-earlier-N.jsonl"
            )
        store.begin(start, description, evaluation_due=evaluation_due, new_evaluations=new_evaluations)
        if best is not None and not best_is_lost:
            store.checkpoints.copy_from(saved, best)

    runtime.from_first(begin)
    return before, evaluation_due
