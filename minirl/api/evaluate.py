"""`minirl.evaluate`: a run's starting model against its trained one. It trains nothing, and writes nothing there."""

import contextlib
import gc
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minirl import config, console, plugins, seeds
from minirl.api.run import assemble, explaining_memory
from minirl.config import Job, saved
from minirl.config.overrides import Overrides, as_pairs
from minirl.data.splits import Splits
from minirl.errors import InputError
from minirl.eval import tables
from minirl.eval.tables import Measured, Record
from minirl.pins import Pins
from minirl.runs import checkpoints
from minirl.runs.former_models import source_class
from minirl.runs.run_folder import is_run
from minirl.runs.trained_model import trained_model
from minirl.train.measuring import Measuring
from minirl.train.resuming import with_published_models
from minirl.train.tokenizing import Tokenizing
from minirl.train.trainer import Trainer, runtime_for

Source = str | os.PathLike | Mapping[str, Any]


class Evaluated(NamedTuple):
    records: list[Record]
    final: dict[str, Measured]  # the trained model, or a config's starting one


class Subject(NamedTuple):
    """What is to be evaluated. A config has no `weights`."""

    name: str
    job: Job
    weights: Path | None = None
    record: dict[str, Any] | None = None
    as_trained: Job | None = None  # if overrides may read or split the data otherwise than the run did


def evaluate(run: Source, overrides: Overrides = ()) -> list[dict[str, Any]]:
    """One record for each set and metric. `run` is a run's folder or a checkpoint, or a config for its model alone."""
    with plugins.temporary_imports(), contextlib.ExitStack() as reading:
        return measure(find(run, overrides, reading)).records


def find(source: Source, overrides: Overrides, reading: contextlib.ExitStack) -> Subject:
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputError(f"evaluate takes one run, and this is a {type(source).__name__}. `minirl eval A B` ranks them")
    path = None if isinstance(source, Mapping) else Path(source).expanduser()
    inside = path and (is_run(path.parent) or (path.parent / checkpoints.STATE).is_file())
    if path and inside and path.name in ("config.yaml", "policy", "reward"):
        path = path.parent
    if path is None or not path.is_dir():
        job = config.load(source, _replacing_held_out(overrides))
        if is_run(Path(job.config.output_dir).expanduser()):
            console.note(
                f"measuring the starting model alone. For the trained one: minirl eval {job.config.output_dir}"
            )
        return Subject(job.config.output_dir if path is None else str(source), job)
    weights, record = trained_model(path, reading)
    if "config" not in record:
        raise InputError(f"{path} does not say what its settings were. Run its config again")
    pairs = as_pairs(overrides)
    saved.require_files(record, pairs)
    # Trust comes from whoever gives this command, and never from a record, which anyone may have written.
    ours = {"shard": False, "compile": False, "trust_remote_code": False}
    tree = record["config"] | {"model": record["config"]["model"] | ours}

    job = config.load(tree, _replacing_held_out(pairs))
    was = config.load(tree, [pair for pair in pairs if pair[0] == "recipe"], environment=False).fixed_settings()
    for key, value in job.fixed_settings().items():
        if key.partition(".")[0] in ("model", "recipe") and key != "model.precision" and value != was.get(key):
            raise InputError(f"{key} cannot change, since the weights in {path} were trained with it")
    job = with_published_models(job, record["identity"], Pins.of(record))
    if not any(key.partition(".")[0] in ("data", "seed", "rollout") for key, _ in pairs):
        return Subject(str(source), job, weights, record)
    moved = [
        (key, value) for key, value in pairs if re.fullmatch(r"recipe|data\.(path(\.\d+(\.path)?)?|encoding)", key)
    ]
    as_trained = config.load(tree, [*moved, ("data.eval_path", None), ("data.eval_split", None)], environment=False)
    return Subject(str(source), job, weights, record, as_trained.changed({"model": job.config.model}))


def _replacing_held_out(overrides: Overrides) -> Overrides:
    """Held-out rows that are named here take the place of a share that the run held out."""
    pairs = as_pairs(overrides)
    named = any(key in ("data.eval_path", "data.eval_split") and value not in (None, "null") for key, value in pairs)
    return [*as_pairs(["data.eval_fraction=0"] * named), *pairs]


def measure(subject: Subject) -> Evaluated:
    runtime = runtime_for(subject.job.config)
    with explaining_memory(), seeds.preserved_globals(runtime.device):
        console.note(f"loading {subject.job.config.model.name}")
        pins = Pins.of(subject.record)
        trained_on = _trained_on(subject.as_trained, subject.job, pins) if subject.as_trained else None
        result = _measure(subject, assemble(subject.job, runtime, pins, trained_on))
    gc.collect()  # the next run should not find these weights in its way
    return result


def _trained_on(as_trained: Job, job: Job, pins: Pins) -> Splits:
    """Return the run's own rows. The same ones are held out again, unless another share of them is asked for."""
    tokenizing = Tokenizing(as_trained, source_class(pins).start(as_trained.config.model, pins))
    splits = tokenizing.load_data(quiet=True)
    same_share = as_trained.config.data.eval_fraction == job.config.data.eval_fraction
    return splits if same_share else splits._replace(held_out=())


def _measure(subject: Subject, trainer: Trainer) -> Evaluated:
    measuring = Measuring(trainer, trains=subject.weights is not None)
    if not measuring.sets:
        raise InputError(
            f"{subject.name} has no held-out rows that were not trained on. "
            "Give data.eval_path=FILE, or eval.sets.NAME.path=FILE"
        )
    if subject.weights is None or subject.record is None:
        start = measuring()
        return Evaluated(tables.records(subject.name, start, None), start)
    _check_start(subject.record["identity"], trainer)
    weights = _unmerged(subject.weights, subject.record, trainer)
    start = measuring()
    trainer.load_part(weights.name, weights.parent, subject.record)
    own_rows = subject.record.get("held_out") == trainer.description()["held_out"]
    final = measuring()
    chosen = subject.record.get("chosen") if own_rows else None
    return Evaluated(tables.records(subject.name, start, final, chosen), final)


def _check_start(identity: dict[str, str], trainer: Trainer) -> None:
    settings = trainer.config
    if identity["model.name"] != trainer.models.fingerprints["model.name"]:
        raise InputError(f"model.name: {settings.model.name} is no longer the model that the run started from")
    if identity["data.path"] == trainer.trained_rows.fingerprint:
        return
    if settings.data.eval_fraction:
        raise InputError(
            "data.path no longer has the rows that the run was trained on, so there is no telling which were held out. "
            "Put the data back, or give rows that were not trained on as data.eval_path=FILE"
        )
    console.warn("data.path has changed since the run, so rows that were trained on may be among those evaluated")


def _unmerged(weights: Path, record: dict[str, Any], trainer: Trainer) -> Path:
    """A finished run's reward model is merged, and its adapters are in the last checkpoint."""
    if weights.name != "reward" or not trainer.config.model.lora.rank or not is_run(weights.parent):
        return weights
    step = record["published"] if record.get("chosen") is None else record["chosen"]
    adapters = checkpoints.Checkpoints(weights.parent / "checkpoints").path(step) / "reward"
    if not adapters.is_dir():
        raise InputError(f"{adapters} is gone, and a reward model that was trained with LoRA is evaluated from there")
    return adapters
