"""Finding a run's trained model and its starting one, while the run may be training and pruning."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from minirl import console, files
from minirl.config.overrides import literal
from minirl.errors import InputError
from minirl.models.source import ModelSource
from minirl.runs.checkpoints import is_checkpoint, read_checkpoint
from minirl.runs.record import Record
from minirl.runs.store import MODELS, RunStore, origin_of


def trained_model(path: Path, reading: contextlib.ExitStack) -> tuple[Path, Record]:
    """Return the folder of a run's or a checkpoint's model, and its record.

    An unfinished run's model is its latest. The model's files last until `reading` is closed.
    """
    while True:  # until what was found is not pruned before it is held
        home, record = _locate(path)
        try:
            if is_checkpoint(home):
                return _held(home, reading), record | {"chosen": None}
            for name in "policy", "reward":
                if (home / name).is_dir():
                    return home / name, record
        except FileNotFoundError:
            if home.exists():
                raise
        if home.exists():
            raise InputError(f"{path} has no model yet")


def _locate(path: Path) -> tuple[Path, Record]:
    """Return the run's folder or the checkpoint that has the model, and its record."""
    if is_checkpoint(path):
        try:
            return path, read_checkpoint(path)
        except files.Damaged as error:
            problem = f"is damaged: {error}" if path.exists() else "has been pruned"
            raise InputError(f"{path} {problem}") from error
    store = RunStore.open(path)
    steps = store.checkpoints.steps()
    if not steps or steps[-1] == store.record.get("published"):
        return path, store.record
    newest = store.checkpoints.newest()
    if newest is None:
        return path, store.record
    checkpoint, _ = newest
    console.note(f"{path} has not finished: using {checkpoint.name}")
    return checkpoint, store.record


def _held(checkpoint: Path, reading: contextlib.ExitStack) -> Path:
    """Return the checkpoint's model as links to its files, or as copies from another disk."""
    names = list(json.loads((checkpoint / files.MANIFEST).read_bytes()))
    model = "policy" if any(name.startswith("policy/") for name in names) else "reward"
    try:
        scratch = reading.enter_context(tempfile.TemporaryDirectory(dir=files.cache_dir("reading")))
        folder = Path(scratch) / checkpoint.name
        for name in names:
            if name.startswith(f"{model}/"):
                _link_or_copy(checkpoint / name, folder / name)
    except FileNotFoundError:
        raise
    except OSError:  # with no room for a copy, it is read where it lies
        return checkpoint / model
    return folder / model


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def start_of(record: Record, trust_remote_code: bool, moved_to: str | None = None) -> ModelSource:
    """Return the model that a saved run started from. Other weights under its name are refused."""
    origin = origin_of(record)
    model = record["config"]["model"]
    if moved_to is None:
        key = "the run's model.name"
        source = origin.source(literal(model["name"]), key, trust_remote_code, model.get("revision"))
    else:
        source = origin.source(moved_to, "--base", trust_remote_code)
    is_pinned = f"{source.name}@{source.revision or 'main'}" in origin.pins.commits
    if is_pinned and not os.path.isdir(source.name):  # noqa: PTH112
        return source  # a commit on the hub cannot change

    found = source.having(record["identity"]["model.name"])
    if found:
        return found
    try:
        cause = f"{source.key}: {source.location} has changed since the run started from it"
    except InputError as error:
        cause = str(error)
    raise InputError(f"{cause}. Say where the starting model is now with --base PATH")


def earlier_runs(model_name: str) -> list[Record]:
    """Return the records of the chain of runs that made a model, from the first that is still there."""
    records: dict[Path, Record] = {}
    with contextlib.suppress(InputError, KeyError, OSError):
        while (folder := Path(model_name).expanduser()).name.startswith(MODELS) and folder.parent.is_dir():
            run = files.run_of(folder)
            if run is None or run in records:
                break
            record = RunStore.open(run).record
            model_name = literal(record["config"]["model"]["name"])
            records[run] = record
    return list(records.values())[::-1]
