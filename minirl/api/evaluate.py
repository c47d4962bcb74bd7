"""`minirl.evaluate`: a run's starting model against its trained one. The run is only read."""

import contextlib
import copy
import gc
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minirl import config, console, plugins, seeds
from minirl.allocation import explaining_memory
from minirl.config import Job
from minirl.config.overrides import Overrides, as_pairs
from minirl.config.settings import Config
from minirl.errors import InputError
from minirl.eval import tables
from minirl.eval.evaluator import Evaluator
from minirl.eval.tables import Measured
from minirl.runs.checkpoints import is_checkpoint
from minirl.runs.record import Record, require_files
from minirl.runs.store import CONFIG, RunStore, is_run, load_job, origin_of
from minirl.runs.trained_model import trained_model
from minirl.runtime import Runtime
from minirl.train import resume
from minirl.train.setup import Setup, runtime_for
from minirl.train.trainer import Trainer

Source = str | os.PathLike | Mapping[str, Any]
# The overrides that say where a run's own data is now, and do not ask for other data.
_MOVES_DATA = re.compile(r"recipe|data\.(path(\.\d+(\.path)?)?|encoding)")


class SavedRun(NamedTuple):
    """A run to evaluate. A config that has not been run has only a name and a job."""

    name: str
    job: Job
    record: Record
    weights: Path | None = None
    trained_job: Job | None = None  # if overrides make `job` read or split the data otherwise


def evaluate(run: Source, overrides: Overrides = ()) -> list[dict[str, Any]]:
    """Return a record for each set and metric, which compares the run's model with its start.

    `run` is a run's folder or a checkpoint. It may also be a config, to measure its model alone.
    """
    with plugins.temporary_imports(), contextlib.ExitStack() as reading:
        records, _ = measure(find(run, overrides, reading))
        return records


def find(source: Source, overrides: Overrides, reading: contextlib.ExitStack) -> SavedRun:
    """Return the run or the config that `source` names. Its files last until `reading` closes."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(f"evaluate takes one run, and this is a {type(source).__name__}. `minirl eval A B` ranks them")
    pairs = as_pairs(overrides)
    if isinstance(source, Mapping):
        job = _config_alone(source, pairs)
        return SavedRun(job.config.output_dir, job, {})
    path = Path(source).expanduser()
    is_inside = is_run(path.parent) or is_checkpoint(path.parent)
    if is_inside and path.name in (CONFIG, "policy", "reward"):
        path = path.parent
    if not path.is_dir():
        return SavedRun(str(source), _config_alone(source, pairs), {})

    weights, record = trained_model(path, reading)
    if "config" not in record:
        raise InputError(f"{path} does not say what its settings were. Run its config again")
    require_files(record["config"], record["paths"], pairs)
    tree = copy.deepcopy(record["config"])
    # Trust comes from whoever gives this command. Anyone may have written the record.
    tree["model"] |= {"shard": False, "compile": False, "trust_remote_code": False}
    job = config.load(tree, _replacing_held_out(pairs))
    _check_same_model(job, tree, pairs, path)
    job = resume.with_renamed_models(job, record["identity"], origin_of(record))
    return SavedRun(str(source), job, record, weights, _trained_job(job, tree, pairs))


def _config_alone(source: Source, pairs: list[tuple[str, Any]]) -> Job:
    job = load_job(source, _replacing_held_out(pairs))
    output_dir = job.config.output_dir
    if is_run(Path(output_dir).expanduser()):
        console.note(f"measuring the starting model alone. For the trained one: minirl eval {output_dir}")
    return job


def _replacing_held_out(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return overrides under which rows that are named replace a share that the run held out."""
    for key, value in pairs:
        if key in ("data.eval_path", "data.eval_split") and value not in (None, "null"):
            return [("data.eval_fraction", 0), *pairs]
    return pairs


def _check_same_model(job: Job, tree: dict[str, Any], pairs: list[tuple[str, Any]], path: Path) -> None:
    """Refuse overrides that would put the run's weights into another kind of model."""
    recipe = [(key, value) for key, value in pairs if key == "recipe"]
    was = config.load(tree, recipe, environment=False).fixed_settings()
    for key, value in job.fixed_settings().items():
        section = key.partition(".")[0]
        shapes_the_weights = section in ("model", "recipe") and key != "model.precision"
        if shapes_the_weights and value != was.get(key):
            raise InputError(f"{key} cannot change, since the weights in {path} were trained with it")


def _trained_job(job: Job, tree: dict[str, Any], pairs: list[tuple[str, Any]]) -> Job | None:
    """Return a job that reads the data as the run did, or None if `job` does so itself."""
    if not any(key.partition(".")[0] in ("data", "seed", "rollout") for key, _ in pairs):
        return None
    moves = [(key, value) for key, value in pairs if _MOVES_DATA.fullmatch(key)]
    without_held_out = [("data.eval_path", None), ("data.eval_split", None)]
    trained_job = config.load(tree, moves + without_held_out, environment=False)
    return trained_job.changed({"model": job.config.model})


def measure(run: SavedRun) -> tuple[list[dict[str, Any]], dict[str, Measured]]:
    """Return the verdicts, and the scores of the trained model, or of a config's starting one."""
    runtime = runtime_for(run.job.config)
    with explaining_memory(), seeds.preserved_globals(runtime.device):
        console.note(f"loading {run.job.config.model.name}")
        result = _measure(run, Trainer(_setup(run, runtime)))
    gc.collect()  # the next run should not find these weights in its way
    return result


def _setup(run: SavedRun, runtime: Runtime) -> Setup:
    origin = origin_of(run.record)
    setup = Setup(run.job, origin, runtime)
    if run.trained_job is not None:
        trained_on = Setup(run.trained_job, origin, runtime).load_data(quiet=True)
        setup.trained_rows = trained_on.train
        # The same rows are held out again, unless another share of them is asked for.
        if run.trained_job.config.data.eval_fraction == run.job.config.data.eval_fraction:
            setup.data = setup.load_data(held_out=trained_on.held_out)
    return setup


def _measure(run: SavedRun, trainer: Trainer) -> tuple[list[dict[str, Any]], dict[str, Measured]]:
    evaluator = Evaluator(trainer, is_trained=run.weights is not None)
    if not evaluator.sets:
        raise InputError(
            f"{run.name} has no held-out rows that were not trained on. "
            "Give data.eval_path=FILE, or eval.sets.NAME.path=FILE"
        )
    if run.weights is None:
        before = evaluator.measure()
        return tables.records(run.name, before, None), before

    _check_start(run.record["identity"], trainer.setup)
    weights = _unmerged(run.weights, run.record, trainer.config)
    before = evaluator.measure()
    trainer.load_part(weights.name, weights.parent, run.record)
    after = evaluator.measure()
    # A step that was chosen on other rows does not flatter these.
    are_own_rows = run.record.get("held_out") == trainer.held_out_description()
    chosen = run.record.get("chosen") if are_own_rows else None
    return tables.records(run.name, before, after, chosen), after


def _check_start(identity: dict[str, str], setup: Setup) -> None:
    """Refuse another starting model than the run's, and a split that cannot be made again."""
    if identity["model.name"] != setup.fingerprints["model.name"]:
        raise InputError(f"model.name: {setup.config.model.name} is no longer the model that the run started from")
    if identity["data.path"] == setup.trained_rows.fingerprint:
        return
    if setup.config.data.eval_fraction:
        raise InputError(
            "data.path no longer has the rows that the run was trained on, so there is no telling which were held out. "
            "Put the data back, or give rows that were not trained on as data.eval_path=FILE"
        )
    console.warn("data.path has changed since the run, so rows that were trained on may be among those evaluated")


def _unmerged(weights: Path, record: Record, settings: Config) -> Path:
    """Return the weights to load. A final reward model is merged, so a checkpoint's stand in."""
    if weights.name != "reward" or not settings.model.lora.rank or not is_run(weights.parent):
        return weights
    step = record["published"] if record.get("chosen") is None else record["chosen"]
    adapters = RunStore(weights.parent).checkpoints.path(step) / "reward"
    if not adapters.is_dir():
        raise InputError(f"{adapters} is gone, and a reward model that was trained with LoRA is evaluated from there")
    return adapters
