"""`minirl.evaluate`: a run's starting model against its trained one. It trains nothing, and writes nothing there."""

import gc
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minirl import config
from minirl.config import Job
from minirl.config.overrides import Overrides, as_pairs
from minirl.core import console, plugins, seeds
from minirl.core.errors import InputError
from minirl.core.pins import Pins
from minirl.outputs import checkpoints, verdicts
from minirl.outputs.run_folder import is_run, trained_model
from minirl.outputs.verdicts import Measured, Record
from minirl.training.launch import assemble, explaining_memory
from minirl.training.measuring import Measuring
from minirl.training.trainer import Trainer, runtime_for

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


def evaluate(run: Source, overrides: Overrides = ()) -> list[dict[str, Any]]:
    """One record for each set and metric. `run` is a run's folder or a checkpoint, or a config for its model alone."""
    with plugins.temporary_imports():
        return measure(find(run, overrides)).records


def find(source: Source, overrides: Overrides) -> Subject:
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
    weights, record = trained_model(path)
    if "config" not in record:
        raise InputError(f"{path} does not say what its settings were. Run its config again")
    saved = record["config"] | {"model": record["config"]["model"] | {"shard": False, "compile": False}}
    was, job = config.load(saved).maths(), config.load(saved, _replacing_held_out(overrides))
    for key, value in job.maths().items():
        if key.partition(".")[0] in ("model", "recipe") and key != "model.precision" and value != was.get(key):
            raise InputError(f"{key} cannot change, since the weights in {path} were trained with it")
    return Subject(str(source), job, weights, record)


def _replacing_held_out(overrides: Overrides) -> Overrides:
    """Held-out rows that are named here take the place of a share that the run held out."""
    pairs = as_pairs(overrides)
    named = any(key in ("data.eval_path", "data.eval_split") and value not in (None, "null") for key, value in pairs)
    return [*as_pairs(["data.eval_fraction=0"] * named), *pairs]


def measure(subject: Subject) -> Evaluated:
    runtime = runtime_for(subject.job.config)
    with explaining_memory(), seeds.preserved_globals(runtime.device):
        console.note(f"loading {subject.job.config.model.name}")
        result = _measure(subject, assemble(subject.job, runtime, Pins.of(subject.record)))
    gc.collect()  # the next run should not find these weights in its way
    return result


def _measure(subject: Subject, trainer: Trainer) -> Evaluated:
    measuring = Measuring(trainer)
    if not measuring.sets:
        raise InputError(f"{subject.name} has no held-out rows. Give data.eval_path=FILE, or eval.sets.NAME.path=FILE")
    if subject.weights is None or subject.record is None:
        start = measuring()
        return Evaluated(verdicts.records(subject.name, start, None), start)
    _check_start(subject.record["identity"], trainer)
    weights = _unmerged(subject.weights, subject.record, trainer)
    start = measuring()
    trainer.load_part(weights.name, weights.parent, subject.record)
    state = weights.parent / checkpoints.STATE
    trainer.progress.step = json.loads(state.read_bytes())["step"] if state.is_file() else subject.record["published"]
    final = measuring()
    return Evaluated(verdicts.records(subject.name, start, final), final)


def _check_start(identity: dict[str, str], trainer: Trainer) -> None:
    settings = trainer.config
    if identity["model.name"] != trainer.models.fingerprints["model.name"]:
        raise InputError(f"model.name: {settings.model.name} is no longer the model that the run started from")
    if settings.data.eval_fraction and identity["data.path"] != trainer.data.fingerprint:
        console.warn("the data is not read or split as in training, so the model may have seen the held-out rows")


def _unmerged(weights: Path, record: dict[str, Any], trainer: Trainer) -> Path:
    """A finished run's reward model is merged, and its adapters are in the last checkpoint."""
    if weights.name != "reward" or not trainer.config.model.lora.rank or not is_run(weights.parent):
        return weights
    adapters = checkpoints.Checkpoints(weights.parent / "checkpoints").path(record["published"]) / "reward"
    if not adapters.is_dir():
        raise InputError(f"{adapters} is gone, and a reward model that was trained with LoRA is evaluated from there")
    return adapters
